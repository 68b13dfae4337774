"""When torch initialises CUDA, and when its own profiler needs CUPTI."""

import contextlib
import os
import weakref

import torch

from otelprof import _native
from otelprof.core import log, signals
from otelprof.hooks import profiler


def install(undo: contextlib.ExitStack, engine: _native.Engine) -> None:
    # On ROCm, `torch.cuda` is AMD's.
    if torch.version.cuda is None:
        return
    profiler.install(undo, engine.torch_profiler_starts, engine.torch_profiler_stopped)
    if torch.autograd.profiler._is_profiler_enabled:
        engine.torch_profiler_starts()
    # torch keeps the callback for good, and a forked child inherits it.
    reference, owner = weakref.ref(engine), os.getpid()

    def attach() -> None:
        if os.getpid() == owner and (running := reference()):
            with log.contained("recording the GPU"):
                running.attach_gpu()

    torch.cuda._lazy_call(attach)


def device_name() -> str:
    """Empty until the job has initialised CUDA itself."""
    # After a device has failed, every call raises.
    with signals.suppress(Exception):
        return str(torch.cuda.get_device_name()) if torch.cuda.is_initialized() else ""
    return ""
