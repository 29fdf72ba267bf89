"""Code that handles parameters. fairscale showed flat local shards, and `fully_shard` shows whole DTensors."""
