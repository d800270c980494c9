"""The passes on loops, and the edits of a loop's state that they share."""
