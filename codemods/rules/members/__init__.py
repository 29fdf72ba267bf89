"""The methods and attributes of a sharded model."""
