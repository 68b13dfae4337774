"""The facts of one process. A new field needs a default, so that what was stored without it still opens."""

import functools

from msgspec import Raw, Struct, field

from otelprof.tables.collectives import Trail
from otelprof.tables.devices import Clocks, Device, DeviceMemory
from otelprof.tables.incidents import Incident, OpenStep
from otelprof.tables.memory import FailedAllocation, HostMemory, Memory, Peak
from otelprof.tables.merging import merged
from otelprof.tables.profile import Profile
from otelprof.tables.rows import USUAL, Row, grouped, total
from otelprof.tables.run_lines import RunLine
from otelprof.tables.site import Site
from otelprof.tables.step_tables import Tables


class Distribution(Struct):
    # Times, and how many steps had each. They are exact while there are few.
    times_ns: list[tuple[int, int]] = []


class NamedCost(Struct, gc=False):
    """The calls and times of an op, a kernel or a module in a usual step."""

    calls: float = 0
    host_ns: float = 0
    device_ns: float = 0
    # Only a module has the rest. Its `host_ns` is without its submodules, and these two are with them.
    forward_ns: float = 0
    backward_ns: float = 0
    class_name: str = ""
    activation_bytes: int = 0


class UnplacedTables(Struct):
    """What was recorded as sums by name, and so cannot be a part of the profile."""

    steps: int = 0
    flops_per_step: float = 0
    ops: dict[str, NamedCost] = {}
    kernels: dict[str, NamedCost] = {}
    modules: dict[str, NamedCost] = {}


class StepFacts(Distribution):
    """What the rows of the steps of one name do not say."""

    # With start-up and failed steps.
    steps: int = 0
    # The next two fields are of the timed steps.
    longest_ns: int = 0
    first_number: int | None = None
    first_token: Distribution | None = None
    per_output_token: Distribution | None = None
    # See `native/totals/counters.h`.
    counters: dict[str, int] = {}
    # The time in the GPU's allocator, in steps in which it had to try again.
    allocator_ns: int = 0
    # The steps that prepared for a backward pass before the job had run any, and had none.
    with_graphs: int = 0
    # Of the latest deep step.
    memory: Memory | None = None
    # The highest of the deep steps that did not fail.
    peaks: list[Peak] = []
    # By device, the least that was held as a step began, after start-up.
    least_held_bytes: dict[str, int] = {}
    unplaced: UnplacedTables = field(default_factory=UnplacedTables)


class CompiledFrame(Struct):
    """See `core.identity`, in which the job describes it."""

    site: Site
    compiles: int
    recompiles: int
    recompile_ns: int
    first_recompile_at: int
    last_recompile_at: int
    guard: str
    gave_up_at: int | None
    breaks: list[tuple[Site, str]]
    is_call: bool = False


class Built(Struct):
    """Where the job built one of its objects."""

    # The user's line. For what a trainer built, the line that built the trainer. For a dataset, the method
    # that makes a sample, which may be a library's.
    site: Site
    # The package that built it for the user, or that the trainer or dataset is from. Otherwise empty.
    library: str = ""
    class_name: str = ""
    # Of a trainer: the arguments that its release knows only by an older name.
    missing_arguments: list[str] = []
    # Only an optimizer has the rest.
    is_torchs: bool = False
    accepts_fused: bool = False
    is_fused: bool = False


class Cache(Struct):
    """What the analysis has derived from a process's tables. Another version of it derives that again."""

    version: str = ""
    entries: dict[str, Raw] = {}


class Process(Struct, kw_only=True, dict=True):
    """Each start of otelprof in a process is one of these."""

    run_id: str
    scheduler_id: str = ""
    attempt: int = 0
    service: str
    rank: int = 0
    local_rank: int | None = None
    world_size: int = 1
    host: str = "unknown"
    pid: int = 0
    # More than one where short-lived children have been added up.
    processes: int = 1
    # The kind of file that it stands for, if that holds no steps.
    source: str = ""

    # Empty for a trace file.
    torch_version: str = ""
    otelprof_version: str = ""
    python_version: str = ""
    device_name: str = ""
    peak_flops: float = 0
    peak_bandwidth: float = 0
    # torch's, in all of the host's ranks that the launcher has told of, and in this one.
    threads: int = 0
    threads_a_rank: int = 0
    cores: float = 0
    # Its part of `cores`, which the ranks on its host may share.
    cores_of_rank: float = 0
    ranks_on_host: int = 1
    # CPU time on its cores while its steps waited for one: of its other `threads`, its `children`, the other
    # `ranks`, and `others`.
    cores_taken_ns: dict[str, int] = {}
    costly_settings: tuple[str, ...] = ()
    has_expandable_segments: bool = False
    ops_in_tf32: tuple[str, ...] = ()
    cpu_has_bfloat16: bool = False
    optimizer: str = ""
    # The training `loader` and its `dataset`, and the latest `optimizer` and `trainer`.
    built: dict[str, Built] = {}
    # What it writes for a usual checkpoint. 0 if that is not known.
    checkpoint_bytes: int = 0
    # The most that a `DataLoader` has started for training.
    loader_workers: int | None = None
    # A trace file says only this much.
    loader_has_workers: bool | None = None
    # The step from which torch.profiler has been recording.
    profiled_since: int | None = None
    compilations: int = 0
    compiled_frames: list[CompiledFrame] = []

    start_unix_ns: int = 0
    # The parts of its life, by the clock.
    run_ns: dict[str, int] = {}
    # By part, the costliest lines outside usual steps.
    run_lines: dict[str, list[RunLine]] = {}
    # The most batches that start-up was seen to fetch with no call of a model between them.
    start_up_fetches: int = 0
    # The lengths of the application's request spans that had steps, and how many had each.
    request_times_ns: list[tuple[int, int]] = []
    # The rollup's rows, merged over the whole run.
    overall: list[Row] = []
    # By name.
    steps: dict[str, StepFacts] = {}
    last_number: int = 0
    last_step_unix_ns: int = 0
    # By unit: all of it, and without that of start-up.
    work: dict[str, float] = {}
    timed_work: dict[str, float] = {}

    finished: bool = True
    stalled: bool = False
    # The phase in which an open step is paused.
    pause: str = ""
    open_step: OpenStep | None = None
    incidents: list[Incident] = []
    trail: Trail = field(default_factory=Trail)

    devices: dict[str, Device] = {}
    clocks: Clocks | None = None
    device_memory: dict[str, DeviceMemory] = {}
    host_memory: HostMemory = field(default_factory=HostMemory)
    # What its control group or its host had left at the last reading.
    free_host_bytes: int | None = None
    # By device, the allocations that failed.
    out_of_memory: dict[str, int] = {}
    # Only a snapshot has the next two fields.
    peaks: list[Peak] = []
    failed_allocation: FailedAllocation | None = None

    # What otelprof has cost the job's threads, and the part of that in start-up, if that is known.
    overhead_ns: int = 0
    start_up_overhead_ns: int | None = None
    own_threads_cpu_ns: int = 0
    exporter_cpu_ns: int = 0
    exported_spans: int = 0
    # What was lost, why, and how many.
    dropped: list[tuple[str, str, int]] = []
    # Why recording ended early, if it did.
    fault: str = ""

    cache: Cache | None = None
    tables = Tables()

    @functools.cached_property
    def profile(self) -> Profile:
        return Profile(self.tables, self.overall, self.run_ns, self.run_lines)

    @functools.cached_property
    def rows_by_name(self) -> dict[str, list[Row]]:
        """`overall`, with an entry for each name in `steps`."""
        rows = grouped(self.overall, lambda row: row.name)
        return {name: rows.get(name, []) for name in self.steps}

    def usual_rows(self, name: str) -> list[Row]:
        """One for each kind of usual step. Where no step was usual, the timed ones stand in, or else all."""
        rows = self.rows_by_name[name]
        usual = [row for row in rows if row.outcome == USUAL and row.steps]
        return usual or [row for row in rows if row.is_timed and row.steps] or rows

    @functools.cached_property
    def usual(self) -> dict[str, Row]:
        """By name, the sums of the usual steps. A name with no timed step has a row of no steps."""
        sums = {}
        for name in self.steps:
            rows = [row for row in self.usual_rows(name) if row.is_timed] or [Row(0, name, 0, 0, steps=0)]
            sums[name] = rows[0] if len(rows) == 1 else merged(rows)
        return sums

    def timed_steps(self, name: str) -> int:
        return sum(row.steps for row in self.rows_by_name[name] if row.is_timed)

    def timed_ns(self, name: str) -> int:
        """Without evaluation, checkpoints and idle time."""
        return sum(row.time_ns for row in self.rows_by_name[name] if row.is_timed)

    @functools.cached_property
    def working_rows(self) -> list[Row]:
        """`overall` after start-up. Windows count only in a process that has no other steps."""
        rows = [row for row in self.overall if row.name != "window"] or self.overall
        return [row for row in rows if row.outcome != "start_up"]

    @functools.cached_property
    def time_ns(self) -> int:
        """The time in steps after start-up. It is never 0."""
        return max(sum(row.wall_ns for row in self.working_rows), 1)

    @functools.cached_property
    def host_waits_ns(self) -> dict[str, int]:
        """By reason."""
        return total(row.waits_ns for row in self.working_rows if row.is_timed)

    def has_phase(self, phase: str) -> bool:
        return any(phase in row.phases_ns for row in self.overall)
