"""`start_up`: much of a run that has ended went on one thing before its first step."""

from collections.abc import Iterator
from typing import NamedTuple

from otelprof.analysis.claims.candidate import Candidate, Claim, Selection
from otelprof.analysis.wording import duration
from otelprof.tables.process import Process
from otelprof.tables.rows import grouped, total
from otelprof.tables.run import Run
from otelprof.tables.run_lines import RunLine
from otelprof.tables.site import Site

_LEAST_SHARE = 0.2
# Nobody would edit a job to save less, once a run.
_LEAST_NS = 3 * 10**9
# A trial run that compiles is mostly compilation, and the real one will not be.
_LEAST_COMPILE_NS = 60 * 10**9
# Fewer fetches may be one step's, or a look at the first batches.
_MANY_FETCHES = 16


class Costliest(NamedTuple):
    """The function that took longest in one phase of start-up, and its costliest line."""

    line: RunLine
    time_ns: int


def find(run: Run) -> Iterator[Candidate]:
    """Any job is mostly start-up at first, so one that still runs is not judged. `restarts` has the start-up
    of later attempts.
    """
    ended = (
        process
        for process in run.attempts[0].processes
        if process.processes == 1 and _has_ended(process) and not is_in_start_up(process)
    )
    found = [(process, cost) for process in ended if (cost := _changeable(process))]
    if not found:
        return
    # Ranks wait for each other, so the slowest to start holds up all of them.
    process, (line, time) = max(found, key=lambda pair: pair[1].time_ns)
    start_up, life = process.run_ns["start_up"], sum(process.run_ns.values())
    if time < _LEAST_SHARE * life:
        return
    ranks = sorted({other.rank for other, cost in found if 2 * cost.time_ns > time})
    where = f" on rank {process.rank}" if len(ranks) < len(run.by_rank) else ""
    yield Candidate(
        kind="start_up",
        title=f"Start-up takes {duration(start_up)}, or {start_up / life:.0%} of the run. "
        f"{duration(time)} of it{where} goes {_on_what(process, line)}.",
        advice=_advice(process, line),
        ranks=ranks,
        subject=str((line.site or line.library_site).whole_function),
        site=line.site or line.library_site,
        share_is_bound=True,
        claims=[Claim(Selection(part=("start_up",)), time, process.rank)],
        outside_steps_ns=start_up,
    )


def is_in_start_up(process: Process) -> bool:
    return all(row.outcome == "start_up" for row in process.overall)


def so_far(process: Process) -> str:
    """For a process that has gone before any step ended. It is empty for any other."""
    if not (is_in_start_up(process) and (start_up := process.run_ns.get("start_up"))):
        return ""
    text = f" That was in start-up, after {duration(start_up)}."
    if cost := _costliest(
        [line for line in process.run_lines.get("start_up", ()) if line.activity != "import"]
    ):
        text += f" {duration(cost.time_ns)} of that went {_on_what(process, cost.line)}."
    return text


def _has_ended(process: Process) -> bool:
    return process.finished or any(incident.kind == "died" for incident in process.incidents)


def _changeable(process: Process) -> Costliest | None:
    """Leaves out what the user cannot shorten: imports, and waits for other ranks or for a first request."""
    lines = process.run_lines.get("start_up", [])
    imports = sum(line.time_ns for line in lines if line.activity == "import")
    awaits_requests = set() if "train" in process.steps else _idle_lines(process)
    cost = _costliest(
        [
            line
            for line in lines
            if line.activity != "import"
            and not (line.activity == "wait" and (not line.site or line.site in awaits_requests))
            and not _waits_for_ranks(line)
        ]
    )
    if cost is None:
        return None
    # The first training step is a part of start-up, and a later one would take this long too.
    usual = process.usual.get("train")
    in_any_step = sum(
        sample.time_ns / max(usual.steps, 1)
        for sample in (usual.lines if usual else ())
        if usual and not sample.thread and sample.site.whole_function is cost.line.site.whole_function
    )
    time = min(round(cost.time_ns - in_any_step), process.run_ns.get("start_up", 0))
    least = _LEAST_COMPILE_NS if cost.line.phase == "compile" else _LEAST_NS
    return Costliest(cost.line, time) if time >= max(least, imports) else None


def _idle_lines(process: Process) -> set[Site]:
    """The lines at which it mostly waits between its steps, and after them."""
    idle = set()
    for part in ("between_steps", "after_last_step"):
        waits = total(
            {line.site: line.time_ns} for line in process.run_lines.get(part, ()) if line.activity == "wait"
        )
        idle |= {site for site, time in waits.items() if 4 * time > sum(waits.values())}
    return idle


def _waits_for_ranks(line: RunLine) -> bool:
    file = line.library_site.file
    return line.phase == "collective" or ("/torch/distributed/" in file and "/checkpoint/" not in file)


def _costliest(lines: list[RunLine]) -> Costliest | None:
    """A script's top level does many unrelated things, so each of its lines stands alone."""

    def place_of(line: RunLine) -> tuple[object, str]:
        site = line.site or line.library_site
        return site if site.function == "<module>" else site.whole_function, line.phase

    places = grouped(lines, place_of)
    for place, time in total({place_of(line): line.time_ns} for line in lines).items():
        return Costliest(max(places[place], key=lambda line: line.time_ns), time)
    return None


def _on_what(process: Process, line: RunLine) -> str:
    site = line.site or line.library_site
    if line.phase == "data":
        # The count is read only now and then, so two digits are kept.
        fetches = int(float(f"{process.start_up_fetches:.2g}"))
        batches = f"about {fetches:,} batches that no model was given" if fetches >= _MANY_FETCHES else "data"
        return f"on fetching {batches}, at {site}"
    if line.phase == "compile":
        return f"on torch.compile, at {site}"
    if line.activity == "load":
        return f"on building or loading a model, at {site}"
    return f"to {site}, which calls {line.library_site}" if line.site and line.library_site else f"to {site}"


def _advice(process: Process, line: RunLine) -> str:
    if line.phase == "data" and process.start_up_fetches >= _MANY_FETCHES:
        return (
            "If the job is resuming, skip those batches' indices in the sampler, so that none is loaded. "
            "If it computes something from them, store the result."
        )
    if line.phase == "compile":
        return (
            "Keep TORCHINDUCTOR_CACHE_DIR on a disk that outlives the job, or compile only a repeated block."
        )
    if line.activity == "load" and line.library_site.file.endswith("/torch/nn/init.py"):
        return (
            'If stored weights replace these initial ones, build the model under torch.device("meta"), and '
            "load with assign=True."
        )
    return "If that gives the same result in each run, store it and read it back. A longer run gains less."
