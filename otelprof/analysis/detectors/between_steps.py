"""`between_steps`: a thread works between its steps again and again, as a request's handler does."""

from collections.abc import Iterator

from otelprof.analysis.claims.candidate import Candidate, Claim, Selection
from otelprof.analysis.wording import duration
from otelprof.tables.process import Process
from otelprof.tables.rows import PAUSES, grouped
from otelprof.tables.run_lines import RunLine
from otelprof.tables.site import Site

# Work that was seen in fewer gaps may have been done once, as when a second model is loaded.
_LEAST_GAPS = 5
# Of all work: that which recurs between steps, and one function's.
_LEAST_SHARE, _LEAST_FUNCTION_SHARE = 0.2, 0.1
_LEAST_NS_A_STEP = 1_000_000
# Fewer samples than this time stands for could be chance.
_LEAST_SAMPLED_NS = 250_000_000
# A wait counts only inside a request's span. Any other may be for the next request.
_WORK = ("load", "run", "native", "blocked")


def find(process: Process) -> Iterator[Candidate]:
    # Training steps follow each other with no gap.
    names = [name for name in process.steps if name != "window" and process.timed_steps(name)]
    names = [name for name in names if name != "train"] or names
    work = _work_among(process.run_lines.get("between_steps", []))
    if process.device_name and not all(process.usual[name].is_paced for name in names):
        work = [line for line in work if not _may_await_device(line)]
    if not (names and work):
        return
    name = max(names, key=process.timed_steps)
    steps, steps_ns = process.timed_steps(name), sum(map(process.timed_ns, names))
    work_ns = sum(line.time_ns for line in work)
    least = max(_LEAST_FUNCTION_SHARE * (steps_ns + work_ns), _LEAST_NS_A_STEP * steps, _LEAST_SAMPLED_NS)
    recurring = [line for line in work if line.site and line.gaps >= _LEAST_GAPS]
    if sum(line.time_ns for line in recurring) < _LEAST_SHARE * (steps_ns + work_ns):
        return
    for function, lines in grouped(recurring, lambda line: _function_of(line.site)).items():
        if (time := sum(line.time_ns for line in lines)) < least:
            continue
        line = max(lines, key=lambda line: line.time_ns)
        # Much of building a model is in its constructors, which no sample can tell from other code.
        activity = "load" if 4 * _time_in(lines, "load") > time else line.activity
        yield Candidate(
            kind="between_steps",
            title=f"Between {name} steps, {duration(time / steps)} a step goes {_on_what(line, activity)}. "
            f"The step itself takes {duration(process.timed_ns(name) / steps)}{_of_requests(process)}.",
            advice=_advice(activity),
            subject=str(function),
            site=line.site,
            step_name=name,
            share_is_bound=True,
            claims=[Claim(Selection(function=function, part=("between_steps",)), time, process.rank)],
            outside_steps_ns=work_ns,
        )


def _work_among(lines: list[RunLine]) -> list[RunLine]:
    """A thread in a library's C code seems to wait while it is off its core. So a call that is often seen
    running is work throughout.
    """
    work = []
    unpaused = (line for line in lines if line.phase not in PAUSES)
    for (_, library_site), own in grouped(unpaused, lambda line: (line.site, line.library_site)).items():
        often_runs = library_site and 4 * _time_in(own, "run", "native") > _time_in(own, "wait")
        work += [line for line in own if line.activity in _WORK or (often_runs and line.activity == "wait")]
    return work


def _may_await_device(line: RunLine) -> bool:
    """Where the device's end of a step is not known, `output.cpu()` may only be waiting for that step."""
    calls_torch = not line.library_site or "/torch/" in line.library_site.file
    return calls_torch and line.activity not in ("run", "load")


def _function_of(site: Site) -> Site:
    """A comprehension or a lambda is a part of the function around it."""
    return Site(site.file, 0, site.function.partition(".<locals>.<")[0])


def _time_in(lines: list[RunLine], *activities: str) -> int:
    return sum(line.time_ns for line in lines if line.activity in activities)


def _on_what(line: RunLine, activity: str) -> str:
    if activity == "load":
        return f"on building or loading a model, at {line.site}"
    calls = f", which calls {line.library_site}" if line.library_site else ""
    return (
        f"on a wait inside the request, at {line.site}{calls}"
        if activity == "blocked"
        else f"to {line.site}{calls}"
    )


def _of_requests(process: Process) -> str:
    count = sum(requests for _, requests in process.request_times_ns)
    if count < _LEAST_GAPS:
        return ""
    mean = sum(time * requests for time, requests in process.request_times_ns) / count
    return f", and a whole request {duration(mean)}"


def _advice(activity: str) -> str:
    if activity == "load":
        return "Load the model once, when the process starts, and keep it."
    if activity == "blocked":
        return "Cache what it waits for, or fetch that ahead of the request."
    return "Make that faster, cache its result, or do it in other processes while the model runs."
