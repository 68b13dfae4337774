"""A file for each kind of finding. Each has a function `find`, and is in one of these lists."""

from otelprof.findings import transfers
from otelprof.findings.kinds import (
    change,
    compilation,
    device_health,
    device_waits,
    failures,
    host,
    hot_code,
    memory_growth,
    memory_peak,
    periodic,
    restarts,
    settings,
    slow_steps,
    stragglers,
    tensor_cores,
)

# These take one step name's past, and run in the exporter.
OF_HISTORY = (change.find, periodic.find, memory_growth.find)
# These take one process's totals.
OF_PROCESS = (
    compilation.find,
    hot_code.find,
    host.find,
    settings.find,
    device_waits.find,
    device_health.find,
    tensor_cores.find,
    memory_peak.find,
)
# These take a whole run.
OF_RUN = (failures.find, slow_steps.find, stragglers.find, transfers.find, restarts.find)

# The most specific first: those that name a rank, then those that name steps, and then the others.
KINDS = (
    "failed",
    "died",
    "stalled",
    "mismatch",
    "restarts",
    "late_rank",
    "imbalance",
    "slow_network",
    "compile",
    "regression",
    "drift",
    "periodic",
    "slow_steps",
    "host",
    "gpu_sync",
    "tensor_cores",
    "waste",
    "gpu_idle",
    "input_bound",
    "hot_code",
    "exposed_communication",
    "pageable_copy",
    "allocator_retries",
    "gpu_throttled",
    "memory_growth",
    "memory_peak",
    "setting",
)
# No process can find these by itself.
OF_ALL_RANKS = ("mismatch", "restarts", "late_rank", "imbalance", "slow_network")
