"""`input_bound` and `hot_code`: usual steps wait for data, or spend much time outside the model."""

from collections.abc import Iterator

from otelprof.analysis import edits, wording, workers
from otelprof.analysis.claims.candidate import Candidate, Claim, Selection
from otelprof.analysis.detectors import loading
from otelprof.analysis.detectors.loading import LEAST_SAMPLED_NS
from otelprof.analysis.wording import duration
from otelprof.tables.process import Process
from otelprof.tables.rows import PAUSES, USUAL, Line, Row, grouped, total
from otelprof.tables.site import NO_SITE, Site

_LEAST_STEPS = 5
# Less time than this in all of a run could be a single pause of the host.
_LEAST_TIMED_NS = 50_000_000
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
    steps, share = wording.steps_called(usual.name), min(time / max(usual.time_ns, 1), 1)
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
        if time < max(least * usual.time_ns, _LEAST_TIMED_NS):
            continue
        if phase == "data":
            where, site = loading.where(process, usual)
            doing, advice = f"waiting for data.{where}", workers.advice(process, usual, time)
        else:
            site = _costliest_line([line for line in _editable_lines(usual) if line.phase == phase], time)
            doing = wording.in_phase(phase) + (f", mostly at {site}." if site else ".")
            advice = wording.ADVICE[phase]
        yield Candidate(
            kind="input_bound" if phase == "data" else "hot_code",
            share_is_bound=True,
            title=f"{_spend(usual, time)} {doing}{_starves(usual)}",
            advice=advice,
            subject=phase,
            site=site or None,
            step_name=usual.name,
            claims=[_claim(time, usual, phase, NO_SITE, process.rank)],
            stated_ns=time,
        )


def _editable_lines(usual: Row) -> list[Line]:
    """A line that also runs the backward pass or the optimizer calls a library's loop, as `fit()` does."""
    loops = edits.lines_that_train(usual)
    return [line for line in usual.lines if not line.thread and line.site not in loops]


def _costliest_line(lines: list[Line], time: float) -> Site:
    """Of the function that has over half of that time, if there is one."""
    for own in grouped(lines, lambda line: line.site.whole_function).values():
        if sum(line.time_ns for line in own) > max(time / 2, LEAST_SAMPLED_NS):
            return max(own, key=lambda line: line.time_ns).site
    return NO_SITE


def _in_functions(usual: Row, process: Process) -> Iterator[Candidate]:
    least = max(_LEAST_FUNCTION_SHARE * usual.time_ns, LEAST_SAMPLED_NS)
    outside = (line for line in _editable_lines(usual) if not (line.in_model or line.phase in _NOT_CODE))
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
        advice = _advice(usual, process)
        yield Candidate(
            kind="hot_code",
            share_is_bound=True,
            title=f"{_spend(usual, time)} {_place(line)}.{_starves(usual)}",
            advice=advice,
            subject=str(function),
            site=line.site,
            step_name=usual.name,
            claims=[_claim(spent, usual, phase, function, process.rank) for phase, spent in times.items()],
            stated_ns=time,
        )


def _advice(usual: Row, process: Process) -> str:
    if not workers.has_spare_core(process):
        return "Make that faster, or do it less often."
    advice = "Make that faster, do it less often, or move it off the step's thread."
    if "backward" in usual.phases_ns and process.loader_workers is None:
        advice += " If it loads batches, prefetch them."
    return advice


def _place(line: Line) -> str:
    where = "in a hook of the backward pass" if line.phase == "backward" else wording.in_phase(line.phase)
    calls = f", which calls {line.inner}" if line.inner and line.inner is not line.site else ""
    return f"{where}, at {line.site}{calls}"
