"""Backward passes. Observing autograd's nodes instead would cost a launch-bound step over 2 %."""

import contextlib

import torch

from otelprof import _native
from otelprof.hooks.patch import patched


def install(undo: contextlib.ExitStack) -> None:
    undo.enter_context(patched(torch.autograd, "_engine_run_backward", _native.wrap_backward))
