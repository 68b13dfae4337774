"""`setting`: something that is meant for debugging has been left on."""

from collections.abc import Iterator

from otelprof.model.finding import Finding
from otelprof.model.stored import Process

_SETTINGS = {
    "anomaly_detection": (
        "Autograd's anomaly detection is on, which traces every op and checks every gradient.",
        "Remove torch.autograd.set_detect_anomaly(True) or detect_anomaly.",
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
}


def find(process: Process) -> Iterator[Finding]:
    for name in process.costly_settings:
        if name in _SETTINGS:
            yield Finding(kind="setting", title=_SETTINGS[name][0], advice=_SETTINGS[name][1], subject=name)
