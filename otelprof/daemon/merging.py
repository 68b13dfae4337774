"""Adds one process's totals to another's."""

import functools
from collections import Counter
from typing import Any, TypeVar

import msgspec

from otelprof.export.totals import StepTotals
from otelprof.tables.devices import DeviceMemory, HostCost
from otelprof.tables.memory import HostMemory, Memory
from otelprof.tables.rows import grouped
from otelprof.tables.run_lines import RunLine
from otelprof.tables.site import Site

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
    "longest_ns",
    "first_number",
    "start_up_fetches",
}


def merged(earlier: _Value, later: _Value, field: str = "") -> _Value:
    """Numbers are added, and of two texts the later is kept. Neither argument is changed."""
    result: Any
    if earlier is None or later is None or isinstance(later, str | bool | Site):
        result = earlier if not later and earlier is not None else later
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
        later = msgspec.structs.replace(later, has_label=earlier.has_label)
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
    if field in ("times_ns", "request_times_ns"):
        # Three digits keep a percentile within 0.5 %.
        digits = 3 if len(both) > _MAX_TIMES else 19
        return sorted(_sums((round(time, digits - len(str(time))), n) for time, n in both).items())
    if both and isinstance(both[0], HostCost):
        alike = grouped(both, lambda cost: (cost.kind, cost.name, cost.call, cost.site))
        costs = (functools.reduce(merged, own) for own in alike.values())
        return sorted(costs, key=lambda cost: -cost.time_ns)[:_MAX_ENTRIES]
    if both and isinstance(both[0], RunLine):
        same = grouped(both, lambda line: (line.site, line.library_site, line.phase, line.activity))
        lines = (functools.reduce(merged, own) for own in same.values())
        return sorted(lines, key=lambda line: -line.time_ns)[:_MAX_ENTRIES]
    return both[-_MAX_ENTRIES:]


def _sums(counts: Any) -> Counter[Any]:
    sums: Counter[Any] = Counter()
    for key, count in counts:
        sums[key] += count
    return sums
