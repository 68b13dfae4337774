"""Steps of a job that has no optimizer, and updates its parameters by hand.

No call marks such an update, so a step ends with its last backward pass. One parameter is watched, to learn
how many passes a step has.
"""

import collections
import contextlib
import weakref
from typing import Any

import torch

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.patch import Target, never_compiled

_MAX_NODES = 1000


def install(undo: contextlib.ExitStack, target: Target) -> None:
    _native.find_updates_with(Updates())
    undo.callback(_native.find_updates_with, None)


class Updates:
    def __init__(self) -> None:
        self._parameter: weakref.ref[Any] | None = None
        self._version = 0
        self._has_changed = False
        self._trains = False
        self._passes = 0
        self._passes_a_step = 1

    @never_compiled
    def ends_step(self, outputs: Any, in_training_mode: bool) -> bool:
        """Called before each backward pass. Says whether it is the last of its step."""
        with log.contained("finding steps without an optimizer"), torch._C.DisableTorchFunction():
            if self._parameter is not None or not _has_other_steps():
                return self._count_pass(outputs, in_training_mode)
        _native.find_updates_with(None)
        return False

    def _count_pass(self, outputs: Any, in_training_mode: bool) -> bool:
        parameter = self._parameter() if self._parameter else None
        # An update through `.data` leaves the version as it was, but the gradient is cleared after it.
        changed = parameter is not None and parameter._version != self._version
        self._has_changed |= changed
        if self._passes and (changed or parameter is None or parameter.grad is None):
            if self._trains and self._passes % self._passes_a_step:
                _native.updated_by_hand()
            self._passes_a_step, self._passes = self._passes, 0
        parameter = _find_parameter(outputs) if parameter is None else parameter
        if parameter is None:
            return False
        self._parameter, self._version = weakref.ref(parameter), parameter._version
        self._passes += 1
        # A server may take gradients too, but of a model in eval mode that never changes.
        if not self._trains and (in_training_mode or self._has_changed):
            self._trains = True
            _native.optimizer_built(False)
        return self._trains and self._passes % self._passes_a_step == 0


def _has_other_steps() -> bool:
    """The user marks steps, or an optimizer was built before otelprof started."""
    classes = [torch.optim.Optimizer]
    for each in classes:
        classes += each.__subclasses__()
    return not _native.automatic_step() or any(hasattr(each.step, "hooked") for each in classes)


def _find_parameter(outputs: Any) -> Any:
    """The one nearest to the loss, or else any tensor that takes a gradient."""
    nodes = collections.deque(getattr(each, "grad_fn", None) for each in outputs)
    leaf = None
    for _ in range(_MAX_NODES):
        if not nodes or isinstance(leaf, torch.nn.Parameter):
            break
        if (node := nodes.popleft()) is not None:
            leaf = node.variable if type(node).__name__ == "AccumulateGrad" else leaf
            nodes.extend(following for following, _ in node.next_functions)
    return leaf
