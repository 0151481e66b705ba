"""Training runs, and storing what they measured."""
