"""A file for each kind of finding. Each has a function `find`, and is in one of these lists."""

from collections.abc import Callable, Iterable

from otelprof.analysis.claims.candidate import Candidate
from otelprof.analysis.detectors import (
    between_steps,
    change,
    checkpoints,
    communication,
    compilation,
    device_health,
    device_waits,
    evaluation,
    failures,
    host,
    hot_code,
    memory_growth,
    memory_peak,
    periodic,
    restarts,
    rollouts,
    settings,
    slow_steps,
    start_up,
    stragglers,
    tensor_cores,
    transfers,
    waste,
)
from otelprof.tables.process import Process
from otelprof.tables.run import Run

# Detectors that need only one process's tables. Its exporter caches what they find.
OF_PROCESS: tuple[Callable[[Process], Iterable[Candidate]], ...] = (
    change.find,
    periodic.find,
    evaluation.find,
    between_steps.find,
    checkpoints.find,
    memory_growth.find,
    compilation.find,
    hot_code.find,
    host.find,
    settings.find,
    device_waits.find,
    device_health.find,
    tensor_cores.find,
    waste.find,
    rollouts.find,
    memory_peak.find,
)
# Detectors that set ranks against each other. An exporter calls them on a run of its one process.
OF_RUN: tuple[Callable[[Run], Iterable[Candidate]], ...] = (
    failures.find,
    slow_steps.find,
    stragglers.find,
    transfers.find,
    communication.find,
    restarts.find,
    start_up.find,
)
# The kinds that a process can find by itself. Each has a series in the metric `otelprof_finding`.
KINDS_OF_ONE_PROCESS = (
    "allocator_retries",
    "between_steps",
    "compile",
    "died",
    "drift",
    "exposed_communication",
    "failed",
    "gpu_idle",
    "gpu_sync",
    "gpu_throttled",
    "host",
    "hot_code",
    "input_bound",
    "memory_growth",
    "memory_peak",
    "more_work",
    "pageable_copy",
    "periodic",
    "regression",
    "setting",
    "slow_op",
    "slow_steps",
    "stalled",
    "start_up",
    "tensor_cores",
    "waste",
)
