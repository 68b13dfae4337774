"""`slow_steps`: the slow steps of one cause."""

from collections import defaultdict
from collections.abc import Iterator

from otelprof._native import CAUSE_ADVICE
from otelprof.findings import advice, ranks
from otelprof.findings.sums import duration, time_after_start_up
from otelprof.model.finding import Finding
from otelprof.model.stored import Process
from otelprof.model.summary import RankedIncident
from otelprof.model.totals import function_of


def find(processes: list[Process]) -> Iterator[Finding]:
    groups: dict[tuple[str, str], list[RankedIncident]] = defaultdict(list)
    for incident in ranks.incidents(processes):
        if incident.kind == "slow":
            groups[incident.step_name, incident.cause].append(incident)
    run = max(map(time_after_start_up, processes))
    many_ranks = len({process.rank for process in processes}) > 1
    for (name, cause), group in groups.items():
        worst = group[0]
        # Only the latest incidents are stored, but all are counted.
        having = {each.rank for each in group}
        count = max(
            len(group),
            *(
                each.steps[name].slow.get(cause, 0)
                for each in processes
                if name in each.steps and each.rank in having
            ),
            0,
        )
        lost = sum(each.duration_ns - each.usual_ns for each in group) * count / len(group)
        where = f" on rank {worst.rank}" if many_ranks else ""
        title = f"{ranks.step_called(name, worst.number)} was slow{where}: {worst.explanation.rstrip('.')}."
        if worst.waiting_ranks:
            title += f" Rank {worst.rank} was late, and the others waited for it."
        if count > 1:
            title += f" It is the worst of {count:,} with this cause, which lost {duration(lost)}."
        own = next(each for each in processes if each.rank == worst.rank)
        # A newer release may have stored a cause that this one does not know.
        usual_advice = CAUSE_ADVICE.get(cause, "")
        if cause == "data" and worst.advice in ("", usual_advice):
            worst.advice = advice.on_data(own)
        elif cause == "unknown" and not own.torch_version:
            worst.advice = advice.to_see_lines(own)
        yield Finding(
            kind="slow_steps",
            title=title,
            advice=worst.advice or usual_advice,
            share=min(lost / run, 1),
            steps=(min(each.number for each in group), max(each.number for each in group)),
            ranks=sorted(having),
            trace_id=worst.trace_id or None,
            subject=function_of(worst.explanation.rpartition(" at ")[2])
            if cause in ("code", "op") and " at " in worst.explanation
            else cause,
        )
