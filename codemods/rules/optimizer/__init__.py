"""Optimizers and gradient scalers."""
