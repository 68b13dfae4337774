"""For jobs that run on the CUPTI double. Once it is imported, torch seems to have started CUDA."""

import ctypes
import os

import torch

KERNEL, MEMCPY, MEMSET, PEER_COPY = 10, 1, 2, 22
NO_CALL, NO_WORK, DROPPED, ZERO_TIMES, BY_DRIVER, FALSE_END = 1, 2, 4, 8, 16, 32

double = ctypes.CDLL(os.environ["DOUBLE_DRIVER"])
retry_allocation = ctypes.CDLL(os.environ["DOUBLE_ALLOCATOR"]).double_retry
synchronize = double.double_synchronize
torch.cuda._lazy_call = lambda call, **options: call()
torch.cuda.init = lambda: None
torch.cuda.CUDAGraph.capture_begin = lambda graph: double.double_capture(1)
torch.cuda.CUDAGraph.capture_end = lambda graph: double.double_capture(0)

_library = torch.library.Library("gpu", "DEF")


def launch(name="", micros=50, kind=KERNEL, device=0, stream=7, count=1, flaws=0):
    double.double_launch(
        kind, name.encode(), ctypes.c_int64(int(1000 * micros)), device, stream, count, flaws
    )


def op(name, body):
    """A real op, `gpu::NAME`, that runs `body`."""
    _library.define(f"{name}() -> ()")
    _library.impl(name, body, "CompositeExplicitAutograd")
    return getattr(torch.ops.gpu, name)
