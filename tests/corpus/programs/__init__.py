"""The jobs that `corpus.record` runs."""
