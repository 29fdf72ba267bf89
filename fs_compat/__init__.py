"""fairscale's API on torch's own distributed training."""
