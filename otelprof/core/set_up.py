"""How a job is set up, as far as that can make it slow."""

import os
import sys
from pathlib import Path

from otelprof.core import cgroup, signals

_VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
}


def costly_settings() -> set[str]:
    found = {name for name, value in _VARIABLES.items() if os.environ.get(name, "").upper() == value}
    tracemalloc = sys.modules.get("_tracemalloc")
    if os.environ.get("PYTHONTRACEMALLOC", "0") != "0" or (tracemalloc and tracemalloc.is_tracing()):
        found.add("tracemalloc")
    if sys.gettrace() is not None:
        found.add("trace_function")
    return found


def has_expandable_segments() -> bool:
    values = (os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    return any("expandable_segments:True" in each.replace(" ", "") for each in values)


def own_threads() -> int:
    return int(sys.modules["torch"].get_num_threads())


def threads_and_cores() -> tuple[int, float]:
    """torch's threads in all of this host's ranks, and the cores that they have."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return own_threads() * (int(ranks) if ranks.isdecimal() else 1), cgroup.cores()


def ops_in_tf32() -> tuple[str, ...]:
    """Of `matmul` and `conv`, those that torch may run in TF32 on a GPU when their tensors are float32."""
    backends = sys.modules["torch"].backends
    # torch before 2.9 lacks these names.
    with signals.suppress(AttributeError):
        settings = {"matmul": backends.cuda.matmul, "conv": backends.cudnn.conv}
        return tuple(op for op, setting in settings.items() if setting.fp32_precision == "tf32")
    return ()


def cpu_has_bfloat16() -> bool:
    with signals.suppress(OSError), Path("/proc/cpuinfo").open() as description:
        flags = next((line for line in description if line.startswith("flags")), "")
        return "avx512_bf16" in flags.split()
    return False


def cores_of_rank(cores: float, ranks_on_host: int) -> float:
    """torchrun's ranks share their cores. Slurm and MPI mostly bind each rank to cores of its own."""
    fits = len(os.sched_getaffinity(0)) * ranks_on_host <= (os.cpu_count() or 0)
    return cores if fits and "LOCAL_WORLD_SIZE" not in os.environ else cores / ranks_on_host
