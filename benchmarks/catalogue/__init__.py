"""Jobs with known faults, and healthy ones, to score what otelprof says of them."""

from benchmarks.catalogue.score import run

__all__ = ["run"]
