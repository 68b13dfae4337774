"""From a device's kernels: `gpu_idle`, `gpu_sync`, `exposed_communication` and `pageable_copy`."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from otelprof._native import format_bytes
from otelprof.findings import wording
from otelprof.findings.steps import usual_of, usual_step_ns
from otelprof.findings.sums import duration
from otelprof.model.finding import Found
from otelprof.model.rows import total
from otelprof.model.run import Process
from otelprof.model.site import shown
from otelprof.model.totals import DeviceWaits, HostCost

_LEAST_SHARE = 0.1
# These two have a remedy that costs nothing, so less is worth a finding.
_LEAST_SYNC_SHARE = 0.05
_LEAST_COPY_SHARE = 0.02
_FIRST_USE = (
    "Such a call is slow when a library or a kernel is first used, so leave warm-up out of the profile. "
    "If it is slow in every step, "
)


def find(process: Process) -> Iterator[Found]:
    for name, device in process.devices.items():
        if device.waits and device.waits.steps and device.waits.time_ns:
            found = _Waits(name, _as_in_usual_steps(device.waits, process), process)
            yield from filter(
                None,
                (found.gaps(), found.small_kernels(), found.sync(), found.communication(), found.copies()),
            )


def _as_in_usual_steps(waits: DeviceWaits, process: Process) -> DeviceWaits:
    """Takes out the cost of recording, which is the time by which recorded steps exceed usual ones."""
    usual = [usual_of(totals) for name, totals in process.steps.items() if name != "window"]
    waited = _sum(waits.gaps) + _sum(waits.small_kernels)
    # Where most steps are recorded, the usual ones have that cost too.
    if not waited or sum(each.steps for each in usual) < 2 * waits.steps:
        return waits
    step = max(usual_step_ns(each) for each in usual if each.steps)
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


class _Waits:
    def __init__(self, device: str, waits: DeviceWaits, process: Process) -> None:
        self._device, self._waits, self._process = device, waits, process
        # A window has no length of the job's choosing, so figures for one would mean nothing.
        has_steps = process.steps.keys() != {"window"}
        windows = process.steps["window"].steps if "window" in process.steps else 0
        self._steps = max(waits.steps - windows, 1) if has_steps else 1
        self._a_step = " a step" if has_steps else ""
        idle = 1 - waits.busy_ns / waits.time_ns
        self._is_idle = f"{device} is idle {min(idle, 0.999):.{1 if idle > 0.99 else 0}%} of the time"

    def _time(self, time: float) -> str:
        return duration(time / self._steps, exact=True) + self._a_step

    def _share(self, time: float) -> float:
        return min(time / self._waits.time_ns, 1)

    def _without_syncs(self, time: int) -> float:
        """What a synchronisation explains is ranked under that."""
        waited = _sum(self._waits.gaps) + _sum(self._waits.small_kernels)
        return self._share(time * (1 - min(_sum(self._waits.syncs) / waited, 1)))

    def gaps(self) -> Found | None:
        gaps = self._waits.gaps
        if self._share(time := _sum(gaps)) < _LEAST_SHARE:
            return None
        top = gaps[0]
        others = [each for each in gaps[1:3] if each.kind and each.time_ns > top.time_ns / 5]
        then = "".join(
            f", {duration(each.time_ns / self._steps, exact=True)} {_doing(each)}" for each in others
        )
        return Found(
            kind="gpu_idle",
            title=f"{self._is_idle}. It waits {self._time(time)} for the host, which spends "
            f"{duration(top.time_ns / self._steps, exact=True)} of that {_doing(top)}{then}.",
            advice=_advice_on_gap(top, self._process)
            if top.time_ns > time / 10
            else wording.on_launches(self._process, self._device),
            share=self._without_syncs(time),
            subject="host",
            blamed=top.name,
            site=top.site or None,
            place=top.name if top.kind == "phase" else "other" if top.kind == "python" else "gaps",
        ).shown_by(top.longest)

    def small_kernels(self) -> Found | None:
        small = self._waits.small_kernels
        if self._share(time := _sum(small)) < _LEAST_SHARE:
            return None
        count, own = sum(each.count for each in small), sum(each.amount for each in small)
        ops = list(total({each.name: each.time_ns} for each in small if each.kind == "op"))[:3]
        return Found(
            kind="gpu_idle",
            title=f"{self._is_idle}, and {self._time(time)} of that is before kernels too small for their "
            f"launches: {count / self._steps:,.0f} of them run for {duration(own / count, exact=True)} each, "
            f"after a wait of {duration(time / count, exact=True)}"
            + (f". Most come from {', '.join(ops)}." if ops else "."),
            advice=wording.on_launches(self._process, self._device),
            share=self._without_syncs(time),
            subject="launches",
            place="launches",
            blamed=next(iter(ops), ""),
        ).shown_by(next((each for each in small if each.name in ops[:1]), small[0]).longest)

    def sync(self) -> Found | None:
        syncs = self._waits.syncs
        if self._share(time := _sum(syncs)) < _LEAST_SYNC_SHARE:
            return None
        top = syncs[0]
        return Found(
            kind="gpu_sync",
            title=f"The host waits {self._time(top.amount)} for {self._device} {_doing(top)}, and so cannot "
            f"queue work ahead. That leaves the device idle for {self._time(top.time_ns)}.",
            advice="Remove that synchronisation, or do it every few steps. Keep values on the device, "
            "and copy them with non_blocking=True.",
            site=top.site or None,
            place="syncs",
            blamed=top.name if top.kind == "op" else top.call,
            share=self._share(time),
        ).shown_by(top.longest)

    def communication(self) -> Found | None:
        time = self._waits.exposed_ns
        if self._share(time) < _LEAST_SHARE:
            return None
        kernels = total(
            {
                name: kernel.gpu_ns
                for name, kernel in each.kernels.items()
                if name.startswith(("nccl", "rccl"))
            }
            for each in self._process.steps.values()
        )
        mostly = f", mostly in {next(iter(kernels))}" if kernels else ""
        return Found(
            kind="exposed_communication",
            title=f"{self._device} spends {self._time(time)}, or {self._share(time):.0%} of the time, "
            f"in communication with no compute beside it{mostly}.",
            advice="That includes waiting for other ranks, so look for a late one first. "
            + wording.ADVICE["transfer"],
            subject="collective",
            place="collective",
            blamed=next(iter(kernels), ""),
            share=self._share(time),
        ).shown_by(self._waits.longest_exposed)

    def copies(self) -> Found | None:
        copies = self._waits.pageable_copies
        time, size = _sum(copies), sum(each.amount for each in copies)
        if self._share(time) < _LEAST_COPY_SHARE and time < max(self._waits.busy_ns / 4, 10**6):
            return None
        rate = f", at {size / time:.1f} GB/s" if size else ""
        amount = f" of {format_bytes(size // self._steps)}" if size else ""
        return Found(
            kind="pageable_copy",
            title=f"Copies{amount} between pageable memory and {self._device} take {self._time(time)}{rate}, "
            f"mostly {_doing(copies[0], with_call=False)}.",
            advice="Pin that memory, with pin_memory=True in the DataLoader or with Tensor.pin_memory(), "
            "and copy with non_blocking=True.",
            site=copies[0].site or None,
            place="copies",
            blamed=copies[0].call,
            share=self._share(time),
        ).shown_by(copies[0].longest)


def _sum(costs: Sequence[HostCost]) -> int:
    return sum(each.time_ns for each in costs)


def _doing(cost: HostCost, with_call: bool = True) -> str:
    call, site = cost.call if with_call else "", f" at {shown(cost.site)}" if cost.site else ""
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
