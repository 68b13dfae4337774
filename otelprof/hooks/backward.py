"""Backward passes. One wrapper marks the whole pass, which is cheaper than observing each of its nodes."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from otelprof import _native
from otelprof.hooks.patch import Target, copy_metadata, patched, when_imported


class _NativeWrapper(functools.partial):  # type: ignore[type-arg]
    """It has a function's attributes, but no Python frame for torch.compile or a traceback to show."""

    __qualname__: str

    def __reduce__(self) -> str:
        return self.__qualname__


def install(undo: contextlib.ExitStack, target: Target) -> None:
    wrapper = _wrap(torch.autograd._engine_run_backward)
    # Pickle looks for it in the module that defines it.
    for module in (torch.autograd, torch.autograd.graph):
        undo.enter_context(patched(module, "_engine_run_backward", lambda _: wrapper))
    when_imported("megatron.core.pipeline_parallel.schedules", undo, functools.partial(_patch_megatron, undo))


def _patch_megatron(undo: contextlib.ExitStack, schedules: ModuleType) -> None:
    """Its schedules call autograd's engine directly."""
    undo.enter_context(patched(schedules, "custom_backward", _wrap))


def _wrap(original: Callable[..., Any]) -> Callable[..., Any]:
    wrapper = _NativeWrapper(_native.wrap_backward(original))
    copy_metadata(wrapper, original)
    return wrapper
