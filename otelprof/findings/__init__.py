"""From a run's stored data to what it means. Nothing here reads a clock or the job."""
