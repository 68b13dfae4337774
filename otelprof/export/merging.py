"""Adds one process's totals to another's."""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from otelprof.model.rows import Line
from otelprof.model.totals import DeviceMemory, HostCost, HostMemory, KindTotal, Memory, StepTotals

_Value = TypeVar("_Value")
# The most entries of a list or a table. The job's own limits are of the same size.
_MAX_ENTRIES = 128
_MAX_TIMES = 2048
_MAX_STEP_NAMES = 32
_MAX_STEP_LABELS = 7
# These are readings, and not sums.
_LARGEST_OF = (Memory, DeviceMemory, HostMemory)
_LARGEST = {
    "last_number",
    "last_step_unix_ns",
    "last_activity_unix_ns",
    "loader_workers",
    "optimizers",
    "backward_passes",
    "no_grad_passes",
    "period",
    "repeats",
}
# The entries of these lists are added up where they have the same key.
_KEYS: dict[type, Callable[[Any], object]] = {
    HostCost: lambda each: (each.kind, each.name, each.call, each.site),
    Line: lambda each: (each.site, each.thread, each.phase, each.in_model),
    KindTotal: lambda each: (each.optimizers, each.backward_passes, each.evaluates, each.inference),
}


def merged(earlier: _Value, later: _Value, field: str = "") -> _Value:
    """Numbers are added, and of two texts the later is kept. Neither argument is changed."""
    result: Any
    if earlier is None or later is None or isinstance(later, str | bool):
        result = earlier if later in (None, "", False) and earlier is not None else later
    elif isinstance(later, msgspec.Struct):
        result = _merged_struct(earlier, later)
    elif isinstance(later, dict):
        result = _merged_table(earlier, later)
    elif isinstance(later, list):
        result = _merged_list(earlier, later, field)
    else:
        result = max(earlier, later) if field in _LARGEST else earlier + later  # type: ignore[call-overload,operator]
    return result  # type: ignore[no-any-return]


def _merged_struct(earlier: Any, later: Any) -> Any:
    if isinstance(later, _LARGEST_OF):
        return max(earlier, later, key=lambda each: each.peak_bytes)
    if isinstance(later, StepTotals):
        # Each child counts its steps from 0.
        timeline = [(earlier.steps + number, time) for number, time in later.timeline]
        later = msgspec.structs.replace(later, timeline=timeline, has_label=earlier.has_label)
    return type(later)(
        *(merged(getattr(earlier, name), getattr(later, name), name) for name in later.__struct_fields__)
    )


def _merged_table(earlier: Any, later: dict[str, Any]) -> dict[str, Any]:
    table = dict(earlier)
    for key, value in later.items():
        is_step = isinstance(value, StepTotals)
        if key not in table and len(table) >= (_MAX_STEP_NAMES if is_step else _MAX_ENTRIES):
            key = "other"
        if is_step and key not in table and len(table) >= _MAX_STEP_LABELS:
            value = msgspec.structs.replace(value, has_label=False)
        table[key] = merged(table.get(key), value)
    return table


def _merged_list(earlier: Any, later: list[Any], field: str) -> list[Any]:
    both = [*earlier, *later]
    if field == "buckets":
        return [a + b for a, b in zip(earlier, later, strict=True)]
    if field == "dropped":
        return [(*key, count) for key, count in _sums(((what, why), n) for what, why, n in both).items()]
    if field == "times_ns":
        # Three digits keep a percentile within 0.5 %.
        digits = 3 if len(both) > _MAX_TIMES else 19
        return sorted(_sums((round(time, digits - len(str(time))), n) for time, n in both).items())
    if field == "timeline":
        pairs = (both[at : at + 2] for at in range(0, len(both), 2))
        return both if len(both) <= 2 * _MAX_ENTRIES else [(p[0][0], max(t for _, t in p)) for p in pairs]
    if both and (key_of := _KEYS.get(type(both[0]))):
        by_key: dict[object, Any] = {}
        for each in both:
            by_key[key_of(each)] = merged(by_key.get(key_of(each)), each)
        return sorted(by_key.values(), key=lambda each: -getattr(each, "time_ns", 0))[:_MAX_ENTRIES]
    return both[-_MAX_ENTRIES:]


def _sums(counts: Any) -> Counter[Any]:
    sums: Counter[Any] = Counter()
    for key, count in counts:
        sums[key] += count
    return sums
