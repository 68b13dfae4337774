"""Scales recorded ops to a usual step, and says what a step would gain if they took less."""

from collections.abc import Iterable, Sequence

from otelprof.findings import calls, peaks
from otelprof.findings.calls import Call, grouped
from otelprof.findings.steps import device_idle, usual_of
from otelprof.findings.sums import per_step, without_pauses
from otelprof.model.rows import COMPUTING, OpRow, Row, total
from otelprof.model.run import Process

# On the host: what recording adds to an op, what dispatching it takes, and what Python takes around a call.
_RECORDING_NS, _DISPATCH_NS = 1000, 1000
_LEAST_PYTHON_NS, _MOST_PYTHON_NS = 2000, 10_000
# Any core with 256-bit vectors reaches these.
_CORE_FLOPS, _CORE_BANDWIDTH = 30e9, 10e9
# Smaller calls say little of the machine's rates.
_LARGE_CALL_NS, _LARGE_CALL_BYTES = 50_000, 2**22
# A well-tuned kernel reaches about this part of a data sheet's rates, and none takes less than this time.
EFFICIENCY, _LEAST_KERNEL_NS = 0.6, 2000


class Work:
    def __init__(self, name: str, process: Process, rows: Iterable[OpRow], recent: Sequence[Row]) -> None:
        self.name, self.process, self.recent = name, process, recent
        self.totals = process.steps[name]
        self.usual = usual_of(self.totals)
        self.steps = calls.recorded_steps(rows, [number for number, _ in self.totals.rejudged])
        self.calls = calls.merged(self.steps)
        self._by_phase = grouped(self.calls, lambda call: call.row.phase)
        # By phase. It is unknown unless the steps follow one stream.
        self.idle = device_idle([self.usual])
        self.backward_passes = max((each.backward_passes for each in self.usual.kinds[:1]), default=0)
        self.has_kernels = any(call.device_ns for call in self.calls)
        on_device = (call.flops and call.row.devices not in ("", "cpu") for call in self.calls)
        self.is_on_device = self.has_kernels or any(on_device)
        # What a busy host has added would not be saved. A device's times do not have it.
        waited = min(process.kept_waiting, 0.9) * (not self.is_on_device)
        phases = without_pauses(per_step([self.usual.phases_ns], self.usual.steps))
        self.phases = {phase: (1 - waited) * time for phase, time in phases.items()}
        self.step_ns = sum(self.phases.values())
        self._time_host()
        self._find_rates()
        if self.is_on_device and not self.has_kernels:
            self._estimate_kernels()
        self.work_ns = sum(call.work for call in self.calls)
        self.launch_ns = sum(call.launch for call in self.calls)

    def _time_host(self) -> None:
        """Fits each phase to its usual time, since recorded steps are slower and early ones are cold."""
        recorded = total({row.phase: row.phase_ns for row in rows} for rows in self.steps)
        for phase, own in self._by_phase.items():
            times = [max(each.host_ns - _RECORDING_NS * each.charged_calls, each.host_ns / 3) for each in own]
            outer, usual = sum(each.outer_calls for each in own), self.phases.get(phase, 0)
            needed = max(sum(times) + _LEAST_PYTHON_NS * outer, 1)
            # A device's phases say nothing of the host's time in them.
            slower = 1 if self.is_on_device else usual * len(self.steps) / max(recorded.get(phase, 0), 1)
            scale = min(usual / needed, max(slower, 1))
            spare = (usual - scale * needed) / max(outer, 1) * (not self.is_on_device)
            python = min(scale * _LEAST_PYTHON_NS + spare, _MOST_PYTHON_NS)
            for call, time in zip(own, times, strict=True):
                dispatch = time if self.is_on_device else min(_DISPATCH_NS * call.charged_calls, time)
                call.launch = scale * dispatch + python * call.outer_calls
                call.work = call.device_ns if self.is_on_device else scale * (time - dispatch)

    def _find_rates(self) -> None:
        """Those that the device is known to reach, or the best of this run if that is more."""
        process = self.process
        known = peaks.of(process.device_name)
        self.knows_rates = not self.is_on_device or bool(
            (process.peak_flops or known.flops) and (process.peak_bandwidth or known.bandwidth)
        )
        large = [each for each in self.calls if each.work > _LARGE_CALL_NS * each.calls]

        def best(width: int) -> float:
            products = (each for each in large if each.is_product and each.width == width)
            return max((1e9 * each.flops / each.work for each in products), default=0)

        if self.is_on_device:
            # Only the ratios of an unknown device matter, and those of an A100 are typical.
            typical = known if known.flops else peaks.of("A100")
            narrow = process.peak_flops or typical.flops * (bool(known.flops) or not self.has_kernels)
            single = narrow * typical.float32_flops / typical.flops
            bandwidth = typical.bandwidth * (bool(known.flops) or not self.has_kernels)
        else:
            cores = max(min(process.threads, process.cores), 1)
            narrow = single = max(process.peak_flops or _CORE_FLOPS * cores, best(32))
            bandwidth = _CORE_BANDWIDTH
        single = max(single, best(32), 1e9)
        narrow = max(narrow, best(16), single)
        self.flops_by_width = {
            64: max(single / 2, best(64)),
            32: single,
            16: narrow,
            8: max(2 * narrow, best(8)),
        }
        streaming = (
            each for each in large if not each.is_product and each.bytes > _LARGE_CALL_BYTES * each.calls
        )
        # What fits in a device's cache is faster than its memory.
        seen = max((1e9 * each.bytes / each.work for each in streaming), default=0) * (not known.bandwidth)
        self.bandwidth = process.peak_bandwidth or max(bandwidth, seen, _CORE_BANDWIDTH)

    def _estimate_kernels(self) -> None:
        """With no kernel times, the device's time in each phase is divided by the floors of its ops."""
        idle = self.idle or {}
        for phase, own in self._by_phase.items():
            own = [each for each in own if each.bytes and each.is_on_one_device]
            times = [max(self.floor_of(each), _LEAST_KERNEL_NS * each.calls) for each in own]
            busy = max(self.phases.get(phase, 0) - idle.get(phase, 0), 0)
            scale = busy / max(sum(times), 1)
            # The rest is taken by ops that have no formula.
            scale = min(scale, 2 / EFFICIENCY) if self.knows_rates else scale
            for call, time in zip(own, times, strict=True):
                call.work = scale * time

    def compute_ns(self, call: Call, width: int = 0) -> float:
        """Only products can use tensor cores."""
        width = (width or call.width) if call.is_product else 32
        return 1e9 * call.flops / self.flops_by_width.get(width, self.flops_by_width[32])

    def memory_ns(self, call: Call) -> float:
        return 1e9 * call.bytes / self.bandwidth

    def floor_of(self, call: Call) -> float:
        return max(self.compute_ns(call), self.memory_ns(call))

    def gain(self, work: float, launches: float) -> float:
        """A host and its device run side by side, so a step takes as long as the slower of them."""
        if not self.is_on_device:
            return work + launches
        starved = sum(time for phase, time in (self.idle or {}).items() if phase in COMPUTING)
        host = self.launch_ns if self.idle is None else min(self.launch_ns, self.work_ns)
        host = self.work_ns + starved if starved > self.work_ns / 10 else host
        saved_on_host = launches * min(host / max(self.launch_ns, 1), 2)
        return max(host, self.work_ns) - max(host - saved_on_host, self.work_ns - work)
