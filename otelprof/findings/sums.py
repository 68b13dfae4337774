"""Adds up what several processes have counted."""

from collections.abc import Iterable, Mapping

from otelprof._native import format_duration
from otelprof.model.rows import PAUSES, total


def per_step(counts: Iterable[Mapping[str, int]], steps: int) -> dict[str, float]:
    return {key: count / steps for key, count in total(counts).items()} if steps else {}


def without_pauses(phases: Mapping[str, float]) -> dict[str, float]:
    return {phase: time for phase, time in phases.items() if phase not in PAUSES}


def duration(nanoseconds: float, exact: bool = False) -> str:
    """With `exact`, a time under a millisecond is in microseconds."""
    if exact and nanoseconds < 999_500:
        return f"{nanoseconds / 1e3:.0f} us"
    return format_duration(round(nanoseconds))
