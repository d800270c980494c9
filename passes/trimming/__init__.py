"""The passes that cut a module down for a person to read."""
