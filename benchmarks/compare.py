"""How often `otelprof compare` calls identical runs different, and how often it finds a slowdown of 5 %.

`PAIRS` names a folder in which to keep the runs, or from which to read them.
traceml-ai joins in if it is installed.
"""

import importlib.util
import os
import statistics
from collections import Counter
from pathlib import Path

from benchmarks import harness, pairs
from otelprof.analysis.compare import comparison, repeats
from otelprof.ingest.stored import folders

_SETS = int(os.environ.get("SETS", "100"))
_RUNS_A_SIDE = 5
_IN_TRACEML = {"data": "input", "forward": "forward", "backward": "backward", "optimizer": "optimizer"}


def _otelprof(base, new):
    found = comparison.compare(base, new)
    return found.verdict, found.phases[0].name


def _traceml_summary(run):
    """The means that its summary of a run holds, from the same steps that otelprof compares."""
    steps = list(run.first.tables.steps())[4:]
    phases = {
        f"{'input_wait' if phase == 'data' else phase}_ms": statistics.fmean(
            each.phases_ns.get(phase, 0) for each in steps
        )
        / 1e6
        for phase in pairs.PHASES
    }
    average = {"step_time_cpu_ms": statistics.fmean(each.time_ns for each in steps) / 1e6, **phases}
    # It gives no verdict without a figure for memory.
    memory = {"global": {"worst": {"peak_reserved_bytes": {"value": 2**20}}}}
    step_time = {"global": {"average": average, "window": {"diagnosis_clock": "cpu"}}}
    return {"schema_version": 1.7, "system": {}, "process": {}, "step_time": step_time, "step_memory": memory}


def _traceml(base, new):
    from traceml_ai.reporting.compare.core import build_compare_payload

    found = build_compare_payload(
        lhs_payload=_traceml_summary(base), rhs_payload=_traceml_summary(new), lhs_path="base", rhs_path="new"
    )
    if found["verdict"]["comparability"]["overall"]["state"] != "comparable":
        raise SystemExit(
            f"traceml-ai cannot read the summaries that were made for it: {found['verdict']['why']}"
        )
    metrics = found["sections"]["step_time"]["metrics"]
    verdict = {"REGRESSION": "slower", "IMPROVEMENT": "faster"}.get(found["verdict"]["status"], "same")
    return verdict, max(_IN_TRACEML, key=lambda phase: abs(metrics[f"{_IN_TRACEML[phase]}_ms"]["delta"]))


def _with_several_runs(folder):
    """Each comparison takes five sets that slow the same phase. Neighbouring ones share four of them."""
    counts, phases = Counter(), len(pairs.PHASES)
    for first in range(_SETS - phases * (_RUNS_A_SIDE - 1)):
        numbers = range(first, first + phases * _RUNS_A_SIDE, phases)
        base, same, slow = (
            [folders.latest(folder / str(each) / name) for each in numbers]
            for name in ("base", "same", "slow")
        )
        found = repeats.compare(base, slow)
        counts["comparisons"] += 1
        counts["identical runs called different"] += repeats.compare(base, same).verdict in (
            "slower",
            "faster",
        )
        counts["slowdowns found in the right phase"] += (found.verdict, found.phases[0].name) == (
            "slower",
            pairs.PHASES[first % phases],
        )
    harness.show(
        f"With --all-runs, and {_RUNS_A_SIDE} runs a side",
        ["", "measured"],
        [(what, str(n)) for what, n in counts.items()],
    )


def run(effort):
    folder = Path(os.environ.get("PAIRS") or Path(os.environ["OTELPROF_DIR"], "pairs"))
    if not folder.exists():
        pairs.record(folder, _SETS)
    tools = {
        "otelprof": _otelprof,
        **({"traceml-ai": _traceml} if importlib.util.find_spec("traceml_ai") else {}),
    }
    counts, by_clock = Counter(), []
    for number in range(_SETS):
        base, same, slow = (folders.latest(folder / str(number) / name) for name in ("base", "same", "slow"))
        by_clock.append(abs(comparison.compare(base, same).measured_change))
        for tool, judge in tools.items():
            counts[tool, "false"] += judge(base, same)[0] in ("slower", "faster")
            verdict, phase = judge(base, slow)
            counts[tool, "found"] += (verdict, phase) == ("slower", pairs.PHASES[number % len(pairs.PHASES)])
            counts[tool, "reversed"] += verdict == "faster"
    rows = [
        ("identical pairs called different", "false", harness.against(counts["otelprof", "false"], 5)),
        (
            "slowdowns found in the right phase",
            "found",
            harness.against(counts["otelprof", "found"], 90, at_most=False),
        ),
        ("slowdowns called faster", "reversed", ""),
    ]
    harness.show(
        f"{_SETS} pairs each. Median gap between identical runs: {statistics.median(by_clock):.0%}",
        ["", *tools, "target"],
        [(what, *(str(counts[tool, key]) for tool in tools), target) for what, key, target in rows],
    )
    _with_several_runs(folder)
