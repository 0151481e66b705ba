"""The last layer in dual form."""
