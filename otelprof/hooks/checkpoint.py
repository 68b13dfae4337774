"""Saving checkpoints. These are the innermost calls, so `from torch import save` is covered too."""

import contextlib
import functools
from types import ModuleType

from otelprof.hooks.patch import Target, in_phase, patched, when_imported

_SAVERS = {
    "torch.serialization": "_save",
    "safetensors.torch": "serialize_file",
    "torch.distributed.checkpoint.state_dict_saver": "_save_state_dict",
}


def install(undo: contextlib.ExitStack, target: Target) -> None:
    def patch(name: str, module: ModuleType) -> None:
        undo.enter_context(patched(module, name, in_phase("checkpoint")))

    for module, name in _SAVERS.items():
        when_imported(module, undo, functools.partial(patch, name))
