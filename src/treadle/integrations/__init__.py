"""What compiles on a caller's behalf."""
