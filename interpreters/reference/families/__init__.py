"""The semantics of the ops, in a file for each family."""
