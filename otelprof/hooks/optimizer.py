"""The end of a training step."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.patch import Target, never_compiled_alone, patched


def install(undo: contextlib.ExitStack, target: Target) -> None:
    undo.enter_context(register_optimizer_step_post_hook(_after_step))
    undo.enter_context(patched(torch.optim.Optimizer, "__init__", functools.partial(_wrap_init, target)))


@never_compiled_alone
def _after_step(optimizer: object, args: object, kwargs: object) -> None:
    global _stepped_in_graph
    if is_dynamo_compiling():
        # A native call would break the graph. An assignment to a global does not: torch repeats it after each
        # run of the graph, and `_StoreObserver` sees that.
        _stepped_in_graph = optimizer
    else:
        _native.optimizer_stepped(optimizer)


class _StoreObserver(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        if name == "_stepped_in_graph":
            _native.optimizer_stepped(value)
        else:
            super().__setattr__(name, value)


_stepped_in_graph: object = None
never_compiled_alone(_StoreObserver.__setattr__)
sys.modules[__name__].__class__ = _StoreObserver


def _wrap_init(target: Target, init: Callable[..., None]) -> Callable[..., None]:
    def init_and_notify(*args: Any, **kwargs: Any) -> None:
        if is_dynamo_compiling():
            return init(*args, **kwargs)
        # Called before, because the first optimizer spends seconds on imports, in which start-up would become
        # a window. Called after, so that those seconds do not count as a forward pass.
        _native.find_updates_with(None)
        _native.optimizer_built(False)
        init(*args, **kwargs)
        _native.note_built_optimizer(args[0])
        # Some launchers set the rank's variables only after torch has been imported.
        with log.contained("finding the rank"):
            target.note(optimizer=type(args[0]).__name__)
            target.identify()
        return _native.optimizer_built(True)

    return init_and_notify
