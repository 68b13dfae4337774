"""`host`: the job lacks cores, memory or the GIL."""

from collections.abc import Iterator

from otelprof.analysis import wording
from otelprof.analysis.claims.candidate import Candidate, Claim, Selection, host_wait
from otelprof.tables.process import Process
from otelprof.tables.rows import total

_LEAST_SHARE = 0.15
_LEAST_NS = 300_000_000


def find(process: Process) -> Iterator[Candidate]:
    for reason, verb in wording.WAITS.items():
        time = min(process.host_waits_ns.get(reason, 0), process.time_ns)
        if time < max(_LEAST_SHARE * process.time_ns, _LEAST_NS):
            continue
        detail, site = wording.who_has_the_cores(reason, process), None
        if reason == "gil":
            lines = (line for usual in process.usual.values() for line in usual.lines if line.thread)
            for thread, site in total(({(line.thread, line.site): line.time_ns} for line in lines), most=1):
                detail = f", which thread {thread} holds at {site}"
        yield Candidate(
            kind="host",
            title=f"Steps {verb} for {time / process.time_ns:.0%} of their time{detail}.",
            advice=wording.on_cause(reason, process),
            subject=reason,
            site=site,
            claims=[Claim(Selection(part=host_wait(reason)), time, process.rank)],
            stated_ns=time,
        )
