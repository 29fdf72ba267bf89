"""Facts about fairscale that the runtime, the codemod and the docs share. Standard library only."""
