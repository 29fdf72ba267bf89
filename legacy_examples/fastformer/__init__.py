"""A small masked language model that checkpoints its activation functions and shards its layers."""
