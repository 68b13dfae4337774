"""What a run's processes say together."""
