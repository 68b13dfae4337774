"""What a run's processes say together. `otelprof summary --json` prints a `Summary` as it is."""

from msgspec import Struct

from otelprof.core.identity import CompiledFrame
from otelprof.model.costs import Costs
from otelprof.model.finding import Finding
from otelprof.model.memory import Peak
from otelprof.model.totals import Breakdown, DeviceMemory, Incident, Memory


class Op(Struct):
    name: str
    calls_per_step: float
    self_ns_per_step: float
    gpu_ns_per_step: float


class Range(Struct):
    name: str
    calls_per_step: float
    # With what it encloses.
    ns_per_step: float


class Function(Struct):
    """From stack samples."""

    name: str
    # Its costliest line.
    site: str
    # Empty for the step's own. Another thread counts only while it holds the GIL.
    thread: str
    ns_per_step: float


class Module(Struct):
    """All but `self_ns_per_step` include its submodules."""

    name: str
    class_name: str
    forward_ns_per_step: float
    backward_ns_per_step: float
    self_ns_per_step: float
    gpu_ns_per_step: float
    activation_bytes: int


class Kind(Struct):
    """Steps that differ from the others by design."""

    description: str
    count: int
    # One in this many steps is of this kind, if they come regularly.
    period: int | None
    phase_ns_per_step: dict[str, float]


class Device(Struct):
    rank: int
    name: str
    # Of the time observed.
    busy_share: float | None
    memory: DeviceMemory | None
    breakdown: Breakdown | None


class Steps(Struct):
    name: str
    count: int
    # Empty if only start-up has been seen.
    percentiles_ns: dict[str, int]
    mean_ns: int
    # Percentiles too. They are empty unless the steps generate tokens.
    time_to_first_token_ns: dict[str, int]
    time_per_output_token_ns: dict[str, int]
    timeline: list[tuple[int, int]]
    # This and the other figures for a step are of usual steps: not start-up, and not slow.
    phase_ns_per_step: dict[str, float]
    # From CUDA events on these devices: their time in each phase.
    timed_devices: list[str]
    gpu_phase_ns_per_step: dict[str, float]
    # The time for which they were idle, by the host's phase, and its share of a step. That is `None` where
    # the steps may have work on another device or stream.
    gpu_idle_ns_per_step: dict[str, float]
    host_bound_share: float | None
    start_up_ns: int
    slow: dict[str, int]
    sampled: int
    ops: list[Op]
    kernels: list[Op]
    # Of the latest deep step, on the rank with the highest peak.
    memory: Memory | None
    ranges: list[Range]
    functions: list[Function]
    modules: list[Module]
    # Empty if all are alike.
    kinds: list[Kind]
    # For each process.
    flops_per_second: float | None
    # Of the device's peak. Recomputed activations count as work.
    hfu: float | None
    # Of the rank with most work.
    costs: Costs | None
    # Of the positions in batches of tokens.
    padding_share: float | None


class RankedIncident(Incident, kw_only=True):
    rank: int
    # Other ranks on which the same step was slow because they waited.
    waiting_ranks: list[int]


class Rank(Struct):
    rank: int
    attempt: int
    host: str
    pid: int
    steps: int
    own_ns_per_step: float
    waiting_ns_per_step: float
    resident_bytes: int
    phase_ns_per_step: dict[str, float]
    # The most that its children have held and not shared.
    children_bytes: int


class Collectives(Struct):
    """Those of one kind in one group, in the steps of one name."""

    name: str
    process_group: str
    description: str
    kind: str
    ranks: list[int]
    calls_per_step: float
    bytes_per_step: float
    # On the average rank. These three are `None` unless all the ranks have timed it.
    wait_ns_per_step: float | None
    transfer_ns_per_step: float | None
    bus_bytes_per_second: float | None
    # The ranks that the others waited for most often, each with how often.
    came_last: list[tuple[int, int]]


class Summary(Struct):
    run_id: str
    # Slurm's job id or torchrun's run id, if there is one.
    scheduler_id: str
    # How often torchrun has restarted the run's processes.
    attempt: int
    service: str
    torch_version: str
    finished: bool
    verdict: str
    advice: str
    # Most important first.
    findings: list[Finding]
    late_rank: int | None
    steps: list[Steps]
    incidents: list[RankedIncident]
    ranks: list[Rank]
    devices: list[Device]
    work: dict[str, float]
    # What otelprof has cost the job's threads after start-up.
    overhead_share: float
    # By `threads` and `exporter`, the CPU time that otelprof has taken beside a process, on average.
    own_cpu_ns: dict[str, int]
    exported_spans: int
    dropped: dict[str, int]
    # The parts of a process's wall time.
    run_ns: dict[str, int]
    training_share: float | None
    work_per_second: dict[str, float]
    # By reason, the share of step time for which the host kept steps waiting.
    host_wait_shares: dict[str, float]
    world_size: int
    # Those that have left no summary here.
    missing_ranks: list[int]
    # By device, whether or not the job caught the error.
    failed_allocations: dict[str, int]
    collectives: list[Collectives]
    # The share of the wall time that went on training steps which were not taken again.
    goodput: float | None
    # By `failure`, `restart` and `repeated_steps`. It is empty unless the run was restarted.
    lost_ns: dict[str, int]
    # Of the rank that has recompiled most.
    compiled_frames: list[CompiledFrame]
    # The highest on each device of each rank, largest first.
    peaks: list[Peak]
    # `dump` for the dumps of a flight recorder, and `snapshot` for memory snapshots. Otherwise it is empty.
    source: str
