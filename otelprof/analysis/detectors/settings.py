"""`setting`: something has been left on that the job does not need, or has kept kernels out of a trace."""

from collections.abc import Iterator

from otelprof.analysis.claims.candidate import Candidate
from otelprof.tables.process import Process

_SETTINGS = {
    "anomaly_detection": (
        "Autograd's anomaly detection is on, which traces every op and checks every gradient.",
        "Remove torch.autograd.set_detect_anomaly(True) or detect_anomaly.",
    ),
    "gradients": (
        "The model is called with gradients on, but no backward pass has run. Each call builds a graph, and "
        "keeps its activations.",
        "Call it under torch.no_grad() or torch.inference_mode(). Each thread has its own setting.",
    ),
    "CUDA_LAUNCH_BLOCKING": (
        "CUDA_LAUNCH_BLOCKING=1 is set, so the host waits for every kernel.",
        "Unset it.",
    ),
    "PYTORCH_NO_CUDA_MEMORY_CACHING": (
        "PYTORCH_NO_CUDA_MEMORY_CACHING=1 is set, so every GPU tensor is allocated by the driver.",
        "Unset it.",
    ),
    "TORCH_DISTRIBUTED_DEBUG": (
        "TORCH_DISTRIBUTED_DEBUG=DETAIL is set, which adds a barrier and checks to every collective.",
        "Unset it.",
    ),
    "tracemalloc": (
        "tracemalloc is on, which records a traceback for every Python object.",
        "Remove tracemalloc.start(), or unset PYTHONTRACEMALLOC.",
    ),
    "trace_function": (
        "A debugger or a coverage tool is tracing every Python call.",
        "Run the job without it.",
    ),
    "range_profiler": (
        "CUPTI's range profiler was on. It replays each kernel to read its counters, so the trace has no "
        "kernel times, and the host's times are far too long.",
        "To find where time goes, record again without profiler_metrics. The counters are on the spans that "
        "`otelprof import` makes.",
    ),
    "no_kernels": (
        "The trace has kernel launches but no kernels, so nothing is known of the GPU.",
        "Record again with ProfilerActivity.CUDA, and look for a warning about CUPTI in the job's log.",
    ),
    "unknown_device_events": (
        "The trace has events outside the host's threads that otelprof cannot read as kernels, so nothing is "
        "known of the device.",
        "They are on the spans that `otelprof import` makes, with their category as kineto.category.",
    ),
}


def find(process: Process) -> Iterator[Candidate]:
    # Steps are counted only until the job's first backward pass.
    has_graphs = not process.has_phase("backward") and any(
        2 * facts.with_graphs > facts.steps > 1 for facts in process.steps.values()
    )
    for name in (*process.costly_settings, "gradients" if has_graphs else ""):
        if name in _SETTINGS:
            yield Candidate(kind="setting", title=_SETTINGS[name][0], advice=_SETTINGS[name][1], subject=name)
