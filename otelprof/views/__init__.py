"""Shows findings to a person."""
