"""The data that passes between a job and its exporter, and the format in which it is stored."""
