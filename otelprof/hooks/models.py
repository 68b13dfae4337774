"""Calls of a model, and switches of its mode. The engine tells forward passes and evaluation from them."""

import contextlib

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from otelprof import _native
from otelprof.hooks.patch import Target, never_compiled_alone, patched, when_imported


def install(undo: contextlib.ExitStack, target: Target) -> None:
    watchers = (torch._C._is_torch_function_mode_enabled, torch._C._is_tracing)
    _native.watch_model_calls(torch.nn.Module, torch.is_grad_enabled, torch.Tensor, watchers)
    when_imported("greenlet", undo, lambda module: _native.follow_greenlets(module.getcurrent))
    undo.enter_context(patched(torch.nn.Module, "train", _native.MODE_HOOK))
    # A new class must be watched before its first call, or its layers would pass for models.
    undo.enter_context(register_module_module_registration_hook(_watch_class))
    undo.enter_context(register_module_parameter_registration_hook(_watch_class))


@never_compiled_alone
def _watch_class(owner: object, name: str, member: object) -> None:
    if not is_dynamo_compiling():
        _native.watch_class_of(owner)
