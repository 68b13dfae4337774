"""Backward passes. One hook marks the whole pass, which is cheaper than observing each of its nodes."""

import contextlib
import functools
from types import ModuleType

import torch

from otelprof import _native
from otelprof.hooks.patch import Target, patched, replaced, when_imported


def install(undo: contextlib.ExitStack, target: Target) -> None:
    name = "_engine_run_backward"
    undo.enter_context(patched(torch.autograd, name, _native.BACKWARD_HOOK))
    # This module defines the function, and the one above imports it.
    undo.enter_context(replaced(torch.autograd.graph, name, getattr(torch.autograd, name)))
    when_imported("megatron.core.pipeline_parallel.schedules", undo, functools.partial(_patch_megatron, undo))


def _patch_megatron(undo: contextlib.ExitStack, schedules: ModuleType) -> None:
    """Its schedules call autograd's engine directly."""
    undo.enter_context(patched(schedules, "custom_backward", _native.BACKWARD_HOOK))
