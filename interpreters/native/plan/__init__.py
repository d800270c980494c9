"""What a compiled program does, in which order, and in which memory."""
