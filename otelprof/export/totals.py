"""What a process has counted, as `native/session/messages.cpp` writes it. Metrics are made from this."""

from msgspec import Struct, field

from otelprof.tables.devices import Clocks, Device, DeviceMemory
from otelprof.tables.incidents import Incident, OpenStep
from otelprof.tables.memory import HostMemory, Memory, Peak
from otelprof.tables.run_lines import RunLine


class OpTotal(Struct, gc=False):
    calls: int
    self_ns: int
    gpu_ns: int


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
    # Step times, and how many steps took each.
    times_ns: list[tuple[int, int]] = []
    longest_ns: int = 0
    first_number: int | None = None
    # Otherwise its series are summed under `other`.
    has_label: bool = True
    # Sampled, by function.
    functions_ns: dict[str, int] = {}
    gpu_phases_ns: dict[str, int] = {}
    first_token: TokenTimes | None = None
    per_output_token: TokenTimes | None = None
    # See `StepTotals` in `native/totals/totals.h`.
    allocator_ns: int = 0
    with_graphs: int = 0
    peaks: list[Peak] = []
    least_held_bytes: dict[str, int] = {}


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
    # By part, the costliest lines outside usual steps.
    run_lines: dict[str, list[RunLine]] = {}
    # The most batches that start-up was seen to fetch with no call of a model between them.
    start_up_fetches: int = 0
    # The lengths of the application's request spans that had steps, and how many had each.
    request_times_ns: list[tuple[int, int]] = []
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
