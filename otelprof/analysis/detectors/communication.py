"""`exposed_communication`: a device communicates with no compute beside it."""

from collections.abc import Iterator
from typing import NamedTuple

from otelprof.analysis import wording
from otelprof.analysis.claims.candidate import OWN, TRANSFER, Candidate, Claim, Selection
from otelprof.analysis.detectors import kernels, transfers
from otelprof.analysis.detectors.device_waits import Waits, of_devices
from otelprof.analysis.detectors.joined import joined
from otelprof.tables.process import Process
from otelprof.tables.run import Run

_LEAST_SHARE = 0.1


class _Exposed(NamedTuple):
    share: float
    process: Process
    waits: Waits


def find(run: Run) -> Iterator[Candidate]:
    """The rank that waits least shows what the transfers cost. The rest is some rank's lateness."""
    worst_of_each = []
    for processes in run.by_rank.values():
        own = [
            _Exposed(waits.exposed_share, process, waits)
            for process in processes
            for waits in of_devices(process)
        ]
        if not own:
            return
        worst_of_each.append(max(own, key=lambda exposed: exposed.share))
    share, process, waits = min(worst_of_each, key=lambda exposed: exposed.share)
    if share < _LEAST_SHARE:
        return
    kernel = next(filter(kernels.communicates, kernels.times_of(process)), "")
    title = (
        f"{waits.device} spends {waits.a_step(waits.table.exposed_ns)}, or {share:.0%} of the time, "
        f"in communication with no compute beside it{f', mostly in {kernel}' if kernel else ''}."
    )
    advice, part = wording.ADVICE["transfer"], TRANSFER
    if len(run.by_rank) == 1:
        advice = f"That includes waiting for other ranks, so look for a late one first. {advice}"
        # The device is busy meanwhile, so the time is no part of its idle time or its copies.
        part = (*OWN, "communication")
    elif _is_transfer(run, share):
        title += f" That is on rank {process.rank}, which waits least."
    else:
        return
    yield Candidate(
        kind="exposed_communication",
        share_is_bound=True,
        title=title,
        advice=advice,
        ranks=sorted(run.by_rank),
        subject="collective",
        blamed=kernel,
        claims=[Claim(Selection(phases=("collective",), part=part), share * run.time_ns, process.rank)],
        stated_ns=share * run.time_ns,
    ).shown_by(waits.table.longest_exposed)


def _is_transfer(run: Run, share: float) -> bool:
    """Ranks that take turns at being late all wait, and a pipeline's stages wait for each other by design."""
    if (steps := joined(run)) is None:
        return True
    times = [collectives.transfer_ns_per_step for collectives in transfers.figures(run)]
    is_measured = bool(times) and all(times)
    transfer_share = steps.count * sum(filter(None, times)) / run.time_ns if is_measured else 1
    return not steps.is_pipeline and transfer_share >= share / 2
