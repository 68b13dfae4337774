"""One step on a terminal."""

import time
from collections.abc import Mapping

from otelprof._native import format_bytes
from otelprof.analysis.summary.one_step import StepOnRank
from otelprof.views.terminal import Terminal, duration

_FUNCTIONS = 3
_OUTCOMES = {
    "": "",
    "start_up": ", with start-up",
    "failed": ", and failed",
    "untimed": " on the host",
    "warm_up": ", warming up",
}


def show(number: int, found: list[StepOnRank]) -> None:
    terminal = Terminal(stderr=False)
    for step in found:
        outcome = _OUTCOMES.get(step.outcome, f", and was slow ({step.outcome})")
        terminal.line(
            f"{step.name} step {number} on rank {step.rank} took {duration(step.time_ns)}{outcome}", "bold"
        )
        first, last = step.steps
        ended = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(step.end_unix_ns // 10**9))
        for label, text in {
            "note": f"its own row is gone, so these figures are for steps {first} to {last}"
            if first != last
            else "",
            "why": step.explanation,
            "ended": ended,
            "phases": _times(step.phases_ns),
            "host waits": _times(
                {reason: each for reason, each in step.waits_ns.items() if each > step.time_ns / 100}
            ),
            "sampled": _times(
                {
                    each.site + (f" on thread {each.thread}" if each.thread else ""): each.ns_per_step
                    for each in step.functions[:_FUNCTIONS]
                }
            ),
            "resident": format_bytes(step.resident_bytes) if step.resident_bytes else "",
            "trace": step.trace_id,
        }.items():
            if text:
                terminal.indented(f"{label}: {text}", by=2, style="")


def _times(times: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {duration(each)}" for name, each in times.items())
