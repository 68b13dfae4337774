"""Saving checkpoints. These are the innermost calls, so `from torch import save` is covered too."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from otelprof import _native
from otelprof.hooks.patch import Target, patched, when_imported

_SAVERS = {
    "torch.serialization": "_save",
    "safetensors.torch": "serialize_file",
    "torch.distributed.checkpoint.state_dict_saver": "_save_state_dict",
}


def install(undo: contextlib.ExitStack, target: Target) -> None:
    def patch(name: str, module: ModuleType) -> None:
        undo.enter_context(patched(module, name, _wrap_save))

    for module, name in _SAVERS.items():
        when_imported(module, undo, functools.partial(patch, name))


def _wrap_save(save: Callable[..., Any]) -> Callable[..., Any]:
    def save_as_checkpoint(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return save(*args, **kwargs)
        _native.begin_phase("checkpoint")
        try:
            return save(*args, **kwargs)
        finally:
            _native.end_phase("checkpoint")

    return save_as_checkpoint
