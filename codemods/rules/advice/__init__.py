"""Mistakes that the code had on fairscale too, and small differences that are no reason to hold back."""
