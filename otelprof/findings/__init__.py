"""Pure functions from a run's stored data to what it means."""
