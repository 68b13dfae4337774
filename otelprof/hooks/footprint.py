"""What the native count of parameters, gradients and optimizer state needs to know of torch."""

import contextlib

import torch

from otelprof import _native
from otelprof.hooks.patch import Target


def install(undo: contextlib.ExitStack, target: Target) -> None:
    _native.measure_footprint_with(torch._C.TensorBase, torch.strided, torch._C.DisableTorchFunction)
    undo.callback(_native.forget_footprint)
    _native.find_storages_with(torch._C._data_address)
