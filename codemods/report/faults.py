"""An exception of our own making, in one line in place of a traceback."""

import os


def describe_fault(error: Exception) -> str:
    import traceback  # Slow to import.

    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"internal error at {os.path.basename(frame.filename)}:{frame.lineno}: {type(error).__name__}: {error}"
