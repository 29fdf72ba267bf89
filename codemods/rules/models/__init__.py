"""What a sharded model is made of, and what its forward does."""
