"""Compares runs, and tells a change from noise."""
