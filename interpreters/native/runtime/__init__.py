"""Running a compiled program: its driver, its memory and its threads."""
