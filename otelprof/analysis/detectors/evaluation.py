"""`periodic`, with the subject `eval`: evaluations take much of the time."""

from collections.abc import Iterator

from otelprof.analysis.claims.candidate import Candidate, Claim, Selection
from otelprof.analysis.wording import duration
from otelprof.tables.process import Process
from otelprof.tables.rows import Line, Row, grouped

# Evaluating is needed, so only a large share is worth a finding.
_LEAST_SHARE = 0.5
_LEAST_TIMES = 3
# Fewer samples than this time stands for could be chance.
_LEAST_SAMPLED_NS = 150_000_000


def find(process: Process) -> Iterator[Candidate]:
    for name, rows in process.rows_by_name.items():
        timed = [row for row in rows if row.is_timed]
        time = sum(row.phases_ns.get("eval", 0) for row in timed)
        if name == "window" or time < _LEAST_SHARE * process.time_ns:
            continue
        every = process.tables.timeline(name)
        pausing = [row for row in every if row.steps_with("eval")]
        count = sum(row.steps_with("eval") for row in pausing)
        # Without a loader of its own, an evaluation may be a rollout.
        if count < _LEAST_TIMES or not any(row.evaluated_a_loader for row in every):
            continue
        apart = sum(row.steps for row in every) / count
        when = f"every {apart:.0f} steps" if apart >= 1.5 else "in every step"
        share = time / process.time_ns
        title = f"Evaluations take {share:.0%} of the time: {duration(time / count)} each, {when}."
        site = None
        if lines := _of_costliest_function(timed):
            site = max(lines, key=lambda line: line.time_ns).site
            sampled = min(sum(line.time_ns for line in lines), time)
            title += (
                f" {duration(sampled / count)} of each is in {site.short_function}, mostly at {site.place()}."
            )
        yield Candidate(
            kind="periodic",
            title=title,
            advice="Evaluate less often, or on fewer batches.",
            steps=(pausing[0].number, pausing[-1].last_number),
            subject="eval",
            site=site,
            step_name=name,
            share_is_bound=True,
            claims=[Claim(Selection(name=name, phases=("eval",)), time, process.rank)],
            stated_ns=time,
        )


def _of_costliest_function(rows: list[Row]) -> list[Line]:
    """A model's own `forward` is not what the user would edit, so any other function comes first."""
    lines = (line for row in rows for line in row.lines if line.phase == "eval" and not line.thread)
    functions = grouped(lines, lambda line: line.site.whole_function)
    times = {function: sum(line.time_ns for line in own) for function, own in functions.items()}
    costliest = max(
        (function for function in functions if times[function] >= _LEAST_SAMPLED_NS),
        key=lambda function: (not function.function.endswith("forward"), times[function]),
        default=None,
    )
    return functions[costliest] if costliest else []
