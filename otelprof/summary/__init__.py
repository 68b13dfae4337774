"""`otelprof summary`: reads a run's files, works out what they say, and shows it."""
