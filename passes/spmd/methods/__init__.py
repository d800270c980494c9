"""The ways to compute each op on tiles, in a file for each family."""
