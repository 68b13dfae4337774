"""Opens a run, wherever it comes from, and queries it."""
