"""The data that passes between a job and its exporter, and the run that is made of it."""

# The job needs this too, and must not import the libraries that `store` uses.
SUMMARY_SUFFIX = ".summary.json"
