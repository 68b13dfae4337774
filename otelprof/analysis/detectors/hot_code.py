"""`input_bound` and `hot_code`: usual steps wait for data, or spend much time outside the model."""

from collections.abc import Iterator

from otelprof.analysis import wording
from otelprof.analysis.claims.candidate import Candidate, Claim, Selection
from otelprof.analysis.detectors import loading
from otelprof.analysis.wording import duration
from otelprof.tables.process import Process
from otelprof.tables.rows import PAUSES, USUAL, Line, Row, grouped, total
from otelprof.tables.site import NO_SITE, Site

_LEAST_STEPS = 5
_LEAST_NS_A_STEP = 1_000_000
# Fewer samples than this time stands for could be chance.
_LEAST_SAMPLED_NS = 150_000_000
_LEAST_SHARES = {"data": 0.2, "gc": 0.1, "compile": 0.1}
_LEAST_FUNCTION_SHARE = 0.1
# Phases that have a finding of their own, are the model's work, or wait for others.
_NOT_CODE = {*_LEAST_SHARES, *PAUSES, "forward", "no_grad", "graph", "optimizer", "collective"}


def find(process: Process) -> Iterator[Candidate]:
    for name, usual in process.usual.items():
        if name != "window" and usual.steps >= _LEAST_STEPS:
            yield from _in_phases(usual, process)
            yield from _in_functions(usual, process)


def _spend(usual: Row, time: float) -> str:
    steps, share = wording.steps_called(usual.name, usual=True), min(time / max(usual.time_ns, 1), 1)
    return f"{steps} spend {duration(time / usual.steps)}, or {share:.0%} of their time,"


def _starves(usual: Row) -> str:
    return f" That starves {usual.timed_device}, which is idle meanwhile." if usual.is_paced else ""


def _claim(time: float, usual: Row, phase: str, function: Site, rank: int) -> Claim:
    """The host's waits within that time are the host's to claim."""
    rows = Selection(name=usual.name, outcome=USUAL, phases=(phase,), function=function)
    return Claim(rows, time * usual.own_share, rank)


def _in_phases(usual: Row, process: Process) -> Iterator[Candidate]:
    for phase, least in _LEAST_SHARES.items():
        # A host that is ahead of its device holds nothing up.
        time = (
            usual.idle_ns_per_step.get(phase, 0) * usual.steps
            if usual.is_paced
            else usual.phases_ns.get(phase, 0)
        )
        if time < max(least * usual.time_ns, _LEAST_NS_A_STEP * usual.steps):
            continue
        site = _costliest_line(
            [line for line in usual.lines if line.phase == phase and not line.thread], time
        )
        doing = "waiting for data" if phase == "data" else wording.in_phase(phase)
        doing += f", mostly at {site}" if site else ""
        workers, advice = "", wording.ADVICE[phase]
        if phase == "data":
            advice = loading.advice(process, usual, time, usual.time_ns - time)
            workers, worker_site = loading.in_workers(usual)
            site = worker_site or site
        yield Candidate(
            kind="input_bound" if phase == "data" else "hot_code",
            title=f"{_spend(usual, time)} {doing}.{workers}{_starves(usual)}",
            advice=advice,
            subject=phase,
            site=site or None,
            step_name=usual.name,
            claims=[_claim(time, usual, phase, NO_SITE, process.rank)],
            stated_ns=time,
        )


def _costliest_line(lines: list[Line], time: float) -> Site:
    """Of the function that has over half of that time, if there is one."""
    for own in grouped(lines, lambda line: line.site.whole_function).values():
        if sum(line.time_ns for line in own) > max(time / 2, _LEAST_SAMPLED_NS):
            return max(own, key=lambda line: line.time_ns).site
    return NO_SITE


def _in_functions(usual: Row, process: Process) -> Iterator[Candidate]:
    least = max(_LEAST_FUNCTION_SHARE * usual.time_ns, _LEAST_NS_A_STEP * usual.steps, _LEAST_SAMPLED_NS)
    outside = (line for line in usual.lines if not (line.thread or line.in_model or line.phase in _NOT_CODE))
    for function, lines in grouped(outside, lambda line: line.site.whole_function).items():
        # A thread that is kept waiting is sampled wherever it happened to be.
        if sum(line.time_ns for line in lines) * usual.own_share < least:
            continue
        # The figures are the profile's, so that they agree with the tables.
        places = {(line.phase, line.site) for line in lines}
        costs = process.profile.of_rows(process.usual_rows(usual.name))
        # Backward ops have the lines of their forward ops, which may be this one.
        own = (
            (place, cost)
            for place, cost in costs
            if (place.phase, place.site) in places and not place.is_backward
        )
        times = total({place.phase: cost.host_ns} for place, cost in own)
        if sum(times.values()) * usual.own_share < least:
            continue
        line, time = max(lines, key=lambda line: line.time_ns), sum(times.values())
        advice = "Make that faster, do it less often, or move it off the step's thread."
        if "backward" in usual.phases_ns:
            advice += " If it loads batches, prefetch them."
        yield Candidate(
            kind="hot_code",
            title=f"{_spend(usual, time)} {_place(line)}.{_starves(usual)}",
            advice=advice,
            subject=str(function),
            site=line.site,
            step_name=usual.name,
            claims=[_claim(spent, usual, phase, function, process.rank) for phase, spent in times.items()],
            stated_ns=time,
        )


def _place(line: Line) -> str:
    where = "in a hook of the backward pass" if line.phase == "backward" else wording.in_phase(line.phase)
    calls = f", which calls {line.inner}" if line.inner and line.inner is not line.site else ""
    return f"{where}, at {line.site}{calls}"
