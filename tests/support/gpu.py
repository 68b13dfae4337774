"""The controls of the simulated GPU, for a job that runs on it. Importing this starts CUDA."""

import ctypes
import functools
import os

import torch

KERNEL, MEMCPY, MEMSET, PEER_COPY = 10, 1, 2, 22
NO_CALL, NO_WORK, DROPPED, ZERO_TIMES, BY_DRIVER, FALSE_END = 1, 2, 4, 8, 16, 32

# Both the simulator and the double of CUPTI.
double = ctypes.CDLL(None)
double.simgpu_busy.restype = ctypes.c_int64
synchronize = torch.cuda.synchronize
# The simulator has no cuDNN, and gives the fused kernels of attention no properties.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
_library = torch.library.Library("gpu", "DEF")
_side_stream = functools.cache(lambda name: torch.cuda.Stream())
if "SIMGPU_UNTOUCHED" not in os.environ:
    _held = torch.empty(1, device="cuda")


def _nanos(micros):
    return ctypes.c_int64(int(1000 * micros))


def set_times(kernel_us, gemm_us):
    double.simgpu_set_times(_nanos(kernel_us), _nanos(gemm_us))


def set_transfer(micros):
    double.simgpu_set_transfer(_nanos(micros))


def busy_ns(device=0):
    """All the work that has been given to the device, without collectives."""
    return double.simgpu_busy(device)


def take_memory(mebibytes):
    assert double.simgpu_take_memory(0, ctypes.c_size_t(mebibytes << 20)) == 0


def launch(name="", micros=50, kind=KERNEL, device=0, stream=None, count=1, flaws=0):
    """`stream` is any name for a side stream."""
    handle = (_side_stream(stream) if stream else torch.cuda.current_stream(device)).cuda_stream
    double.simgpu_launch(kind, name.encode(), _nanos(micros), device, ctypes.c_void_p(handle), count, flaws)


def op(name, body):
    """A real op, `gpu::NAME`, that runs `body`."""
    _library.define(f"{name}() -> ()")
    _library.impl(name, body, "CompositeExplicitAutograd")
    return getattr(torch.ops.gpu, name)


def new_stream():
    """The handle of a stream that is not torch's."""
    stream = ctypes.c_void_p()
    assert double.cudaStreamCreateWithPriority(ctypes.byref(stream), 1, 0) == 0
    return stream.value
