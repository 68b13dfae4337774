"""A comparison of two runs on a terminal."""

from collections.abc import Callable

from otelprof._native import format_bytes
from otelprof.analysis.compare.schema import Comparison, Measure
from otelprof.views.terminal import Terminal, counted, duration

_ROWS = 6
# A part that changed by less than this share of a step is noise.
_LEAST_CHANGE = 0.002


def show(found: Comparison) -> None:
    out = Terminal(stderr=False)
    out.line(found.title, "bold")
    for note in found.notes:
        out.line(note)
    out.heading(
        f"{counted(found.base_steps, 'step')} of {found.base_run_id}, and then "
        f"{found.new_steps:,} of {found.new_run_id}"
        if found.base_steps
        else f"{found.base_run_id}, and then {found.new_run_id}"
    )
    time = Measure("step time", found.base_ns, found.new_ns, found.change, found.interval)
    out.table(
        {"measure": False, "base": True, "new": True, "change": True, "interval": True},
        [
            *[_row(time, duration)] * bool(found.base_steps),
            *(_row(each, lambda rate: f"{rate:,.{0 if rate >= 1000 else 2}f}") for each in found.throughput),
            *(_row(each, lambda size: format_bytes(round(size))) for each in found.peak_memory),
        ],
    )
    for name in ("phases", "functions", "modules", "ops", "kernels"):
        parts = [
            each
            for each in getattr(found, name)
            if abs(each.new_ns - each.base_ns) > _LEAST_CHANGE * found.base_ns
        ]
        if parts:
            out.heading(f"{name.capitalize()} that changed most, for a step")
            out.table(
                {name[:-1]: False, "base": True, "new": True, "change": True},
                (
                    (
                        each.name,
                        duration(each.base_ns),
                        duration(each.new_ns),
                        _signed(each.new_ns - each.base_ns),
                    )
                    for each in parts[:_ROWS]
                ),
            )
    if found.functions or found.modules or found.ops:
        out.indented("Only the phases rest on every step. Small changes in the rest may be noise.", by=2)
    if found.differences:
        out.heading("What else differs")
        out.table(
            {"": False, "base": False, "new": False},
            ((each.name, each.base, each.new) for each in found.differences),
        )


def _signed(time: float) -> str:
    return ("-" if time < 0 else "+") + duration(abs(time))


def _row(measure: Measure, shown: Callable[[float], str]) -> list[str]:
    interval = " to ".join(f"{each:+.1%}" for each in measure.interval or ())
    return [measure.name, shown(measure.base), shown(measure.new), f"{measure.change:+.1%}", interval]
