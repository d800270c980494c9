"""The passes that make a module smaller or cheaper, and `optimize`, which runs them all."""
