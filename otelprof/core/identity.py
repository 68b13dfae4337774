"""Which run and which rank this process is."""

import multiprocessing
import os
import socket
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

from otelprof.core import launches, processes, signals

# Set by torchrun, Open MPI, MPICH or Intel MPI, and Slurm. The innermost launcher comes first: under mpirun,
# Slurm's variables describe the one daemon on each node.
_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_LOCAL_SIZE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_WORLD_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")
# A file, a line and a function.
SiteFields = tuple[str, int, str]


class CompiledFrame(TypedDict):
    """A function that torch.compile has compiled, or the rest of one after a graph break."""

    site: SiteFields
    # The site is the line that calls a compiled model of torch's own, and not a compiled function.
    is_call: bool
    compiles: int
    recompiles: int
    recompile_ns: int
    # These two are steps' numbers.
    first_recompile_at: int
    last_recompile_at: int
    # The last that failed.
    guard: str
    # The step in which it hit the recompile limit.
    gave_up_at: int | None
    # The reason at each site.
    breaks: list[tuple[SiteFields, str]]


class _Place(TypedDict):
    site: SiteFields
    library: str
    class_name: str


class Built(_Place, total=False):
    """See `tables.process`, in which it is stored."""

    missing_arguments: list[str]
    is_torchs: bool
    accepts_fused: bool
    is_fused: bool


@dataclass(frozen=True)
class Identity:
    run_id: str
    service: str
    torch_version: str
    rank: int = 0
    scheduler_id: str = ""
    # How often torchrun has restarted the run's processes.
    attempt: int = 0
    # That of the application's spans, once a step has begun under one.
    application_service: str = ""
    # A trace file does not say.
    local_rank: int | None = 0
    world_size: int = 1
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    start_unix_ns: int = field(default_factory=time.time_ns)
    device_name: str = ""
    # These two are 0 unless the user has given them.
    peak_flops: float = 0
    peak_bandwidth: float = 0
    compiled_frames: tuple[CompiledFrame, ...] = field(default=(), hash=False)
    built: dict[str, Built] = field(default_factory=dict, hash=False)
    checkpoint_bytes: int = 0
    # The class of the latest that was built.
    optimizer: str = ""
    # The step from which torch.profiler has been recording.
    profiled_since: int | None = None
    # See `set_up`. The threads and cores are 0 until the process builds an optimizer or stops.
    costly_settings: tuple[str, ...] = ()
    has_expandable_segments: bool = False
    ops_in_tf32: tuple[str, ...] = ()
    cpu_has_bfloat16: bool = False
    threads: int = 0
    threads_a_rank: int = 0
    cores: float = 0
    cores_of_rank: float = 0

    @classmethod
    def of_this_process(cls, run_id: str, peak_flops: float, peak_bandwidth: float) -> "Identity":
        return cls(
            clean(run_id),
            clean(_script_name()),
            str(sys.modules["torch"].__version__),
            scheduler_id=clean(launches.scheduler_id()),
            attempt=_number(("TORCHELASTIC_RESTART_COUNT",), 0),
            peak_flops=peak_flops,
            peak_bandwidth=peak_bandwidth,
        )

    def ranks_on_host(self) -> int:
        """Where no launcher has numbered them on each host, they are taken to share one."""
        is_numbered = _number(_LOCAL_RANK, -1) >= 0
        return _number(_LOCAL_SIZE, (self.local_rank or 0) + 1 if is_numbered else self.world_size) or 1

    def with_current_rank(self) -> "Identity":
        """A process may learn its rank late. It keeps it after its process group has gone."""
        if distributed := _process_group():
            rank, size = distributed.get_rank(), distributed.get_world_size()
        elif self.world_size == 1:
            rank, size = _number(_RANK, 0), _number(_WORLD_SIZE, 1)
        else:
            return self
        # `torch.multiprocessing.spawn` sets no variable, and mostly runs on one host.
        return replace(self, rank=rank, world_size=size, local_rank=_number(_LOCAL_RANK, rank))


def clean(text: str) -> str:
    """Paths and variables can hold bytes that are not UTF-8, which no exporter takes."""
    return text.encode(errors="replace").decode()


def first_run_id() -> str:
    """It serves until the ranks have a process group, and for good if they never have one."""
    shared = launches.on_all_hosts() if _number(_WORLD_SIZE, 1) > 1 else None
    return clean(launches.run_id(shared or launches.on_this_host()))


def agreed_run_id(own: str, is_in_use: bool) -> str:
    """A rank that has exported under its `own` id proposes that to the others."""
    if (distributed := _process_group()) is None:
        return own
    proposal = own if is_in_use else clean(launches.run_id(launches.on_this_host()))
    return launches.agree_on_run_id(distributed, proposal)


def age_of_this_process() -> int:
    """In nanoseconds, or 0 if it cannot be read."""
    with signals.suppress(OSError):
        started = int(processes.process_status(os.getpid())[19]) * 10**9 // os.sysconf("SC_CLK_TCK")
        return max(time.clock_gettime_ns(time.CLOCK_BOOTTIME) - started, 0)
    return 0


def may_yet_join_a_group() -> bool:
    expected = _number(_WORLD_SIZE, 1) > 1 or multiprocessing.parent_process() is not None
    return expected and _process_group() is None


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return (
        distributed if distributed and distributed.is_available() and distributed.is_initialized() else None
    )


def _number(variables: tuple[str, ...], default: int) -> int:
    values = (os.environ.get(variable, "") for variable in variables)
    return next((int(value) for value in values if value.isdecimal()), default)


def _script_name() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    if script.name == "__main__.py":
        return processes.main_module() or script.parent.name
    return script.stem if script.stem not in ("", "-", "-c", "-m") else "python"
