"""The schema of a run, the rollup that bounds it, and the profile that is derived from it."""

# The job needs this too, and must not import the libraries that the other modules use.
SUMMARY_SUFFIX = ".summary.json"
