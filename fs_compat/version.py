"""The fairscale release whose API this is. Old code compares it; fs-compat's own version is in its package metadata."""

__version_tuple__ = (0, 4, 13)
