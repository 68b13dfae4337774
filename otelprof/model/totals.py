"""What a process has counted, as `native/session/messages.cpp` writes it.

A field that is added needs a default, so that a summary which was stored before it existed still opens.
"""

from msgspec import Struct, field

from otelprof.model.memory import Footprint, Peak
from otelprof.model.rows import Line


class OpTotal(Struct, gc=False):
    calls: int
    self_ns: int
    gpu_ns: int


class Breakdown(Struct):
    """Of all the work that was recorded on a device."""

    # From the first start to the last end.
    span_ns: int
    idle_ns: int
    # Each is a union. Copies and sets are in neither.
    compute_ns: int
    communication_ns: int
    overlap_ns: int


class Longest(Struct, array_like=True, frozen=True, gc=False):
    """The longest of a cost's intervals."""

    start_unix_ns: int = 0
    end_unix_ns: int = 0
    # Empty if its step was not kept.
    trace_id: str = ""


class HostCost(Struct, gc=False):
    """What one thing that the host does has cost a device. See `native/totals/device_waits.h`."""

    # `op`, `phase`, `range`, `python` or `kernel`. It is empty for the sum of those that are not listed.
    kind: str
    name: str
    call: str
    site: str
    count: int
    time_ns: int
    amount: int
    longest: Longest = Longest()


class DeviceWaits(Struct):
    """Without start-up, and without steps that evaluate or save."""

    steps: int
    time_ns: int
    busy_ns: int
    exposed_ns: int
    # Each list has the costliest first.
    gaps: list[HostCost]
    small_kernels: list[HostCost]
    syncs: list[HostCost]
    pageable_copies: list[HostCost]
    kernels: list[HostCost] = []
    longest_exposed: Longest = Longest()


class Device(Struct):
    busy_ns: int
    observed_ns: int
    breakdown: Breakdown | None = None
    waits: DeviceWaits | None = None


class Clocks(Struct):
    """What NVML has said of the job's device."""

    watched_ns: int = 0
    # By reason.
    throttled_ns: dict[str, int] = {}
    lowest_mhz: int = 0
    highest_mhz: int = 0


class DeviceMemory(Struct):
    allocated_bytes: int
    reserved_bytes: int
    peak_bytes: int
    # 0 if unknown.
    capacity_bytes: int


class Memory(Struct):
    parameter_bytes: int
    gradient_bytes: int
    optimizer_state_bytes: int
    activation_bytes: int
    peak_bytes: int
    peak_op: str
    peak_module: str
    # As in `cpu` or `cuda:0`. The peak is of the allocations that were recorded there.
    peak_device: str = ""


class FailedAllocation(Struct):
    """With the state of its device at that moment. The sizes after the first are 0 if they are unknown."""

    device: str
    requested_bytes: int = 0
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    free_bytes: int = 0
    capacity_bytes: int = 0


class ModuleTotal(Struct, gc=False):
    class_name: str
    forward_ns: int
    backward_ns: int
    # Without its submodules.
    self_ns: int
    gpu_ns: int
    activation_bytes: int


class HostMemory(Struct):
    """The process's own memory, without the pages of files."""

    resident_bytes: int = 0
    peak_bytes: int = 0
    # Allocated, whether or not it has been touched: now, and when the first step ran.
    mapped_bytes: int = 0
    first_mapped_bytes: int = 0
    # The most that its children have held and not shared. The exporter adds this.
    children_bytes: int = 0


class OpenStep(Struct):
    name: str
    number: int
    site: str
    # The exception for which an `except` or `finally` block is running.
    handling: str
    waits_for_ranks: bool


class KindTotal(Struct):
    """Steps that are alike by design, such as those in which both of a GAN's optimizers step."""

    steps: int
    phases_ns: dict[str, int]
    # These three are of the latest such step.
    optimizers: int
    backward_passes: int
    no_grad_passes: int
    evaluates: bool
    # The distance between the last two such steps, and how often in a row it has been the same.
    period: int
    repeats: int
    # The model that they run, if they infer.
    inference: str = ""


class Padding(Struct):
    """Of batches of tokens."""

    positions: int = 0
    tokens: int = 0
    # The positions that they would have if each were as long as its longest row.
    trimmed: int = 0


class WorkerLine(Struct):
    """The samples that found a `DataLoader`'s worker at one line, while a step waited for data."""

    # The innermost line, if that is a library's.
    inner: str
    running: int
    blocked: int


class UsualSteps(Struct):
    """Without start-up, and without steps that were slow or failed."""

    steps: int
    phases_ns: dict[str, int]
    ranges: dict[str, OpTotal]
    kinds: list[KindTotal]
    # The steps whose ops were all recorded, and their totals.
    sampled: int
    ops: dict[str, OpTotal]
    kernels: dict[str, OpTotal]
    # The same for deep steps.
    deep: int
    flops: int
    modules: dict[str, ModuleTotal]
    lines: list[Line] = []
    # The sampled steps, and the deep ones, in which kernels were recorded.
    with_kernels: int = 0
    deep_with_kernels: int = 0
    # From CUDA events, over this many steps. See `DeviceTiming` in `native/model/device.h`.
    timed_on_device: int = 0
    gpu_phases_ns: dict[str, int] = {}
    timed_device: str = ""
    # The steps whose times are their device's, and its idle time in them by the host's phase.
    paced_by_device: int = 0
    host_bound_ns: dict[str, int] = {}
    # Of the largest first tensor that a model was given, as in `[32, 512]`.
    input_shape: str = ""
    # Of this many steps.
    padding: Padding = field(default_factory=Padding)
    with_tokens: int = 0
    # By site.
    worker_lines: dict[str, WorkerLine] = {}


class TokenTimes(Struct):
    buckets: list[int]
    sum_ns: int
    # Times, and how many steps had each.
    times_ns: list[tuple[int, int]]


class StepTotals(Struct):
    steps: int
    buckets: list[int]
    histogram_sum_ns: int
    phases_ns: dict[str, int]
    start_up_ns: dict[str, int]
    # By cause.
    slow: dict[str, int]
    # By level, the steps whose ops were all recorded.
    sampled: dict[str, int]
    ops: dict[str, OpTotal]
    kernels: dict[str, OpTotal]
    # See `native/totals/counters.h`.
    counters: dict[str, int]
    # Of the latest deep step.
    memory: Memory | None
    # The first step number of each point, and its longest step.
    timeline: list[tuple[int, int]]
    # Step times, and how many steps took each.
    times_ns: list[tuple[int, int]] = []
    usual: UsualSteps | None = None
    # Otherwise its series are summed under `other`.
    has_label: bool = True
    # Sampled, by function.
    functions_ns: dict[str, int] = {}
    gpu_phases_ns: dict[str, int] = {}
    first_token: TokenTimes | None = None
    per_output_token: TokenTimes | None = None
    # See `StepTotals` in `native/totals/totals.h`.
    lost_ns: dict[str, int] = {}
    rejudged: list[tuple[int, str]] = []
    allocator_ns: int = 0
    with_graphs: int = 0
    peaks: list[Peak] = []
    least_held_bytes: dict[str, int] = {}


class Incident(Struct):
    """A step that was slow, failed or stalled, or in which the process died."""

    kind: str = "slow"
    step_name: str = ""
    number: int = 0
    end_unix_ns: int = 0
    duration_ns: int = 0
    usual_ns: int = 0
    collective_ns: int = 0
    cause: str = "unknown"
    explanation: str = ""
    trace_id: str = ""
    has_parent: bool = False
    advice: str = ""
    # The line that was slow, that raised, or at which it is stuck.
    site: str = ""
    # Its `DataLoader` had run out, and no model had been called since.
    out_of_batches: bool = False
    memory: FailedAllocation | None = None
    # The kind of its cause, and the op or kernel.
    detail: str = ""
    blamed: str = ""
    error_type: str = ""
    signal: str = ""
    waits_for_ranks: bool = False
    # The exception for which an `except` or `finally` block was running when it stalled.
    handling: str = ""
    # In which the process died, or the step ran out of memory.
    phase: str = ""
    # Of such a step: what the device held as it began, its model, its input, and its peaks if it was deep.
    held_before_bytes: int = 0
    footprint: Footprint | None = None
    input_shape: str = ""
    peaks: list[Peak] = []

    @property
    def interval(self) -> tuple[int, int] | None:
        return (self.end_unix_ns - self.duration_ns, self.end_unix_ns) if self.trace_id else None


class Totals(Struct):
    steps: dict[str, StepTotals]
    incidents: list[Incident]
    # What was lost, why, and how many.
    dropped: list[tuple[str, str, int]]
    devices: dict[str, Device]
    device_memory: dict[str, DeviceMemory]
    out_of_memory: dict[str, int]
    work: dict[str, float]
    last_number: int
    last_step_unix_ns: int
    last_activity_unix_ns: int
    pause: str
    stalled: bool
    compilations: int
    stalls: int
    # What otelprof has cost the job's threads, and the part of that in start-up, if that is known.
    overhead_ns: int
    start_up_overhead_ns: int | None = None
    # Why recording ended early, if it did.
    fault: str = ""
    # The parts of the wall time.
    run_ns: dict[str, int] = {}
    # `work`, without that of start-up.
    timed_work: dict[str, float] = {}
    host_waits_ns: dict[str, int] = {}
    host_memory: HostMemory = field(default_factory=HostMemory)
    open_step: OpenStep | None = None
    collectives_started: int = 0
    # The most that a `DataLoader` has started for training.
    loader_workers: int | None = None
    # A trace file says only this much.
    loader_has_workers: bool | None = None
    # Of the device whose steps are timed.
    pci_bus_id: str = ""
    # The open marked steps, by name.
    in_flight: dict[str, int] = {}
    # More than one where short-lived children have been added up.
    processes: int = 1
    # The CPU time of otelprof's threads in the job's process.
    own_threads_cpu_ns: int = 0
    # The exporter adds these two.
    exporter_cpu_ns: int = 0
    clocks: Clocks | None = None
