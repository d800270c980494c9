"""What changed between two modules, or from pass to pass of an XLA dump."""
