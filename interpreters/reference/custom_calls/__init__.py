"""The custom calls that the engines know, and the registry that users add to."""
