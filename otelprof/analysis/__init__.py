"""From the tables of a run to its findings, its summary and its comparison with another."""
