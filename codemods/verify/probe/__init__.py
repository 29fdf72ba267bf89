"""The CPU stand-ins. They patch torch, so they run only in child processes."""
