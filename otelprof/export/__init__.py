"""Turns a process's results into what backends take."""
