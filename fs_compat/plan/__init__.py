"""What `fs-migrate plan` works out. The command is the interface: these names may change."""
