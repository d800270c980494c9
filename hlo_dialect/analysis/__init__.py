"""What can be told about ops without running or changing them. Passes and engines share it."""
