"""How a job is set up, as far as that can make it slow."""

import os
import sys

from otelprof.core import cgroup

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


def threads_and_cores() -> tuple[int, float]:
    """torch's threads in all of this host's ranks, and the cores that they have."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return sys.modules["torch"].get_num_threads() * (int(ranks) if ranks.isdecimal() else 1), cgroup.cores()
