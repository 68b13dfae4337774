"""The end of a training step."""

import contextlib
import sys
import time
from types import ModuleType

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.patch import Around, Target, never_compiled_alone, patched, with_hook

_NOTE_SECONDS = 1


def install(undo: contextlib.ExitStack, target: Target) -> None:
    after_step = with_hook(_after_compiled_step, _native.OPTIMIZER_HOOK, "finding training steps")
    undo.enter_context(register_optimizer_step_post_hook(after_step))
    undo.enter_context(patched(torch.optim.Optimizer, "__init__", _Building(target).follow))


def _after_compiled_step(optimizer: object, args: object, kwargs: object) -> None:
    """Only torch.compile runs this, in place of the native hook, which would break its graph.

    An assignment to a global does not: torch repeats it after each run of the graph, and `_StoreObserver`
    sees that.
    """
    global _stepped_in_graph
    _stepped_in_graph = optimizer


class _StoreObserver(ModuleType):
    def __setattr__(self, name: str, value: object) -> None:
        if name == "_stepped_in_graph":
            _native.optimizer_stepped(value)
        else:
            super().__setattr__(name, value)


_stepped_in_graph: object = None
never_compiled_alone(_StoreObserver.__setattr__)
sys.modules[__name__].__class__ = _StoreObserver


class _Building:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._noted_class, self._noted_at = "", 0.0

    def follow(self, optimizer: object, /, *_: object, **__: object) -> Around:
        # Called before, because the first optimizer spends seconds on imports, in which start-up would become
        # a window. Called after, so that those seconds do not count as a forward pass.
        _native.find_updates_with(None)
        _native.optimizer_built(False)
        _result, error = yield
        if error is None:
            _native.note_built_optimizer(optimizer)
            self._note(type(optimizer).__name__)
            _native.optimizer_built(True)

    def _note(self, class_name: str) -> None:
        """This reads files, and a job may build an optimizer for each parameter or each step."""
        if class_name == self._noted_class and time.monotonic() < self._noted_at + _NOTE_SECONDS:
            return
        self._noted_class, self._noted_at = class_name, time.monotonic()
        # Some launchers set the rank's variables only after torch has been imported.
        with log.contained("finding the rank"):
            self._target.note(optimizer=class_name)
            self._target.identify()
