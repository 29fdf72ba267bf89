"""Choosing, reading and safely writing a project's files."""
