"""From a device's kernels: `gpu_idle`, `gpu_sync` and `pageable_copy`."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from otelprof.analysis import wording
from otelprof.analysis.claims.candidate import DEVICE_IDLE, OWN, Candidate, Claim, Selection
from otelprof.analysis.detectors import kernels
from otelprof.analysis.wording import duration, format_bytes
from otelprof.tables.devices import DeviceWaits, HostCost
from otelprof.tables.process import Process
from otelprof.tables.rows import COMPUTING, total

_LEAST_SHARE = 0.1
# These two have a remedy that costs nothing, so less is worth a finding.
_LEAST_SYNC_SHARE = 0.05
_LEAST_COPY_SHARE = 0.02
_FIRST_USE = (
    "Such a call is slow when a library or a kernel is first used, so leave warm-up out of the profile. "
    "If it is slow in every step, "
)


def find(process: Process) -> Iterator[Candidate]:
    for waits in of_devices(process):
        yield from filter(None, (waits.gaps(), waits.small_kernels(), waits.sync(), waits.copies()))


def of_devices(process: Process) -> Iterator["Waits"]:
    for name, device in process.devices.items():
        if device.waits and device.waits.steps and device.waits.time_ns:
            yield Waits(name, _as_in_usual_steps(device.waits, process), process)


def _as_in_usual_steps(waits: DeviceWaits, process: Process) -> DeviceWaits:
    """Takes out the cost of recording, which is the time by which recorded steps exceed usual ones."""
    usual = [row for name, row in process.usual.items() if name != "window"]
    waited = _sum(waits.gaps) + _sum(waits.small_kernels)
    # Where most steps are recorded, the usual ones have that cost too.
    if not waited or sum(each.steps for each in usual) < 2 * waits.steps:
        return waits
    step = max(each.time_ns / each.steps for each in usual if each.steps)
    added = min(max(waits.time_ns - step * waits.steps, 0), waited)

    def scaled(costs: list[HostCost]) -> list[HostCost]:
        return [structs.replace(each, time_ns=round(each.time_ns * (1 - added / waited))) for each in costs]

    return structs.replace(
        waits,
        time_ns=max(round(waits.time_ns - added), waits.busy_ns, 1),
        gaps=scaled(waits.gaps),
        small_kernels=scaled(waits.small_kernels),
        syncs=scaled(waits.syncs),
    )


class Waits:
    """What one device has waited for, in the steps whose kernels were recorded."""

    def __init__(self, device: str, waits: DeviceWaits, process: Process) -> None:
        self.device, self.table, self._process = device, waits, process
        # A window has no length of the job's choosing, so figures for one would mean nothing.
        has_steps = process.steps.keys() != {"window"}
        windows = process.steps["window"].steps if "window" in process.steps else 0
        self._steps = max(waits.steps - windows, 1) if has_steps else 1
        self._unit = " a step" if has_steps else ""
        idle = 1 - waits.busy_ns / waits.time_ns
        self._is_idle = f"{device} is idle {min(idle, 0.999):.{1 if idle > 0.99 else 0}%} of the time"

    def a_step(self, time: float) -> str:
        return duration(time / self._steps) + self._unit

    def _share(self, time: float) -> float:
        return min(time / self.table.time_ns, 1)

    @property
    def exposed_share(self) -> float:
        return self._share(self.table.exposed_ns)

    def _over_the_run(self, time: float) -> float:
        """The recorded steps stand for all."""
        return self._share(time) * self._process.time_ns

    def _claim(self, time: float, rows: Selection) -> Claim:
        return Claim(rows, self._over_the_run(time), self._process.rank)

    def _idle_claims(self, costs: Sequence[HostCost], cause: str) -> list[Claim]:
        """Idle time that a synchronisation explains is claimed under that."""
        idle = _sum(self.table.gaps) + _sum(self.table.small_kernels)
        unexplained = 1 - min(_sum(self.table.syncs) / idle, 1)
        times = total({_phases_of(cost): cost.time_ns} for cost in costs)
        return [
            self._claim(unexplained * time, Selection(phases=phases, part=(*DEVICE_IDLE, cause)))
            for phases, time in times.items()
        ]

    def _on_launches(self) -> str:
        return wording.on_launches(self._process, self.device, kernels.names_in(self._process))

    def gaps(self) -> Candidate | None:
        gaps = self.table.gaps
        if self._share(time := _sum(gaps)) < _LEAST_SHARE:
            return None
        top = gaps[0]
        others = [each for each in gaps[1:3] if each.kind and each.time_ns > top.time_ns / 5]
        then = "".join(f", {duration(each.time_ns / self._steps)} {_doing(each)}" for each in others)
        return Candidate(
            kind="gpu_idle",
            share_is_bound=True,
            title=f"{self._is_idle}. It waits {self.a_step(time)} for the host, which spends "
            f"{duration(top.time_ns / self._steps)} of that {_doing(top)}{then}.",
            advice=_advice_on_gap(top, self._process) if top.time_ns > time / 10 else self._on_launches(),
            subject="host",
            blamed=top.name,
            site=top.site or None,
            claims=self._idle_claims(gaps, "gaps"),
            stated_ns=self._over_the_run(time),
        ).shown_by(top.longest)

    def small_kernels(self) -> Candidate | None:
        small = self.table.small_kernels
        if self._share(time := _sum(small)) < _LEAST_SHARE:
            return None
        count, own = sum(each.count for each in small), sum(each.amount for each in small)
        ops = list(total({each.name: each.time_ns} for each in small if each.kind == "op"))[:3]
        return Candidate(
            kind="gpu_idle",
            share_is_bound=True,
            title=f"{self._is_idle}, and {self.a_step(time)} of that is before kernels too small for their "
            f"launches: {count / self._steps:,.0f} of them run for {duration(own / count)} each, "
            f"after a wait of {duration(time / count)}"
            + (f". Most come from {', '.join(ops)}." if ops else "."),
            advice=self._on_launches(),
            subject="launches",
            claims=self._idle_claims(small, "launches"),
            stated_ns=self._over_the_run(time),
            blamed=next(iter(ops), ""),
        ).shown_by(next((each for each in small if each.name in ops[:1]), small[0]).longest)

    def sync(self) -> Candidate | None:
        syncs = self.table.syncs
        if self._share(time := _sum(syncs)) < _LEAST_SYNC_SHARE:
            return None
        top = syncs[0]
        return Candidate(
            kind="gpu_sync",
            share_is_bound=True,
            title=f"The host waits {self.a_step(top.amount)} for {self.device} {_doing(top)}, and so cannot "
            f"queue work ahead. That leaves the device idle for {self.a_step(top.time_ns)}.",
            advice="Remove that synchronisation, or do it every few steps. Keep values on the device, "
            "and copy them with non_blocking=True.",
            site=top.site or None,
            claims=[self._claim(time, Selection(part=(*DEVICE_IDLE, "syncs")))],
            blamed=top.name if top.kind == "op" else top.call,
        ).shown_by(top.longest)

    def copies(self) -> Candidate | None:
        copies = self.table.pageable_copies
        time, size = _sum(copies), sum(each.amount for each in copies)
        if self._share(time) < _LEAST_COPY_SHARE and time < max(self.table.busy_ns / 4, 10**6):
            return None
        rate = f", at {size / time:.1f} GB/s" if size else ""
        amount = f" of {format_bytes(size // self._steps)}" if size else ""
        return Candidate(
            kind="pageable_copy",
            share_is_bound=True,
            title=f"Copies{amount} between pageable memory and {self.device} take {self.a_step(time)}{rate}, "
            f"mostly {_doing(copies[0], with_call=False)}.",
            advice="Pin that memory, with pin_memory=True in the DataLoader or with Tensor.pin_memory(), "
            "and copy with non_blocking=True.",
            site=copies[0].site or None,
            claims=[self._claim(time, Selection(part=(*OWN, "copies")))],
            blamed=copies[0].call,
        ).shown_by(copies[0].longest)


def _sum(costs: Sequence[HostCost]) -> int:
    return sum(each.time_ns for each in costs)


def _phases_of(cost: HostCost) -> tuple[str, ...]:
    """Only a phase that is itself the cause is known. Ops, and Python among them, can be in any other."""
    return (cost.name,) if cost.kind == "phase" else (*COMPUTING, "other", "collective")


def _doing(cost: HostCost, with_call: bool = True) -> str:
    call, site = cost.call if with_call else "", f" at {cost.site}" if cost.site else ""
    if cost.kind == "phase":
        return "waiting for data" if cost.name == "data" else wording.in_phase(cost.name)
    if cost.kind == "op":
        return f"in {cost.name}{f' ({call})' if call else ''}{site}"
    if cost.kind == "range":
        return f"in {call or 'Python'} under {cost.name}{site}"
    if call or site:
        return f"in {call or 'Python'}{site}"
    return f"outside any op, before {cost.name}" if cost.name else "outside any op"


def _advice_on_gap(cost: HostCost, process: Process) -> str:
    if cost.kind == "phase":
        return wording.on_data(process) if cost.name == "data" else wording.ADVICE[cost.name]
    if "Malloc" in cost.call or "Free" in cost.call:
        return _FIRST_USE + "keep tensors' sizes steady, and do not call torch.cuda.empty_cache()."
    if "Memcpy" in cost.call:
        return "Copy from pinned memory with non_blocking=True, and ahead of time."
    if cost.call and "Synchronize" not in cost.call:
        return _FIRST_USE + "see whether new shapes make it load or tune kernels again."
    faster = "Make that faster, or move it off this thread, so that the host stays ahead of the device."
    if "Compiled Region" in cost.name:
        return 'Much of that is the cost of calling compiled code. Compile it with mode="reduce-overhead".'
    return faster if cost.kind == "op" or cost.site else f"{faster} {wording.to_see_lines(process)}"
