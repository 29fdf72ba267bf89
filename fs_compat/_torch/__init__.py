"""torch's private names and version checks. Nothing outside this package uses either."""
