"""The data that passes between a job and its exporter, and the format in which it is stored."""

# The job needs this too, and must not import the libraries that `stored` uses.
SUMMARY_SUFFIX = ".summary.json"
