"""Fills the tables: from stored runs, trace files, flight recorders' dumps and memory snapshots."""
