"""Aids for tests."""
