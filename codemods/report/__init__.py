"""Findings and their formats."""
