"""The files of a run. Nothing outside this package knows their names or their formats."""
