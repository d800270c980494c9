"""Deciding how each array of a module is cut, and how each op is computed."""
