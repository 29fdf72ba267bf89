"""Run a training script before and after a migration, and compare."""
