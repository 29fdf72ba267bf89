"""What the calls that shard a model become, and their options."""
