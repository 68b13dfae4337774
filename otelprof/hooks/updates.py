"""Steps of a job that has no optimizer, and updates its parameters by hand.

No call marks such an update, so a step ends with its last backward pass. The parameter nearest to each pass's
loss shows how many passes a step has. Only its address is kept: `torch.utils.swap_tensors`, and so
`Module.to`, refuses a tensor that anything else refers to, even weakly.
"""

import collections
import contextlib
import threading
from collections.abc import Container
from typing import Any

import torch

from otelprof import _native
from otelprof.core import log
from otelprof.hooks.patch import Target, never_compiled

_MAX_NODES = 1000
_MAX_PARAMETERS = 64


def install(undo: contextlib.ExitStack, target: Target) -> None:
    _native.find_updates_with(Updates())
    undo.callback(_native.find_updates_with, None)


class Updates(threading.local):
    """Threads may each train a model, so each has its own state."""

    def __init__(self) -> None:
        # By address, the versions of the parameters that this step's passes have led to.
        self._versions: dict[int, int] = {}
        self._has_changed = False
        self._trains = False
        self._passes = 0
        self._passes_a_step = 1

    @never_compiled
    def ends_step(self, outputs: Any, in_training_mode: bool) -> bool:
        """Called before each backward pass. Says whether it is the last of its step."""
        with log.contained("finding steps without an optimizer"), torch._C.DisableTorchFunction():
            if self._versions or not _has_other_steps():
                return self._count_pass(outputs, in_training_mode)
        _native.find_updates_with(None)
        return False

    def _count_pass(self, outputs: Any, in_training_mode: bool) -> bool:
        parameter = _find_parameter(outputs, self._versions)
        if parameter is None:
            return False
        if self._passes and self._was_updated(parameter):
            if self._trains and self._passes % self._passes_a_step:
                _native.updated_by_hand()
            self._passes_a_step, self._passes = self._passes, 0
            self._versions.clear()
        if len(self._versions) < _MAX_PARAMETERS:
            self._versions[parameter._cdata] = parameter._version
        self._passes += 1
        # A server may take gradients too, but of a model in eval mode that never changes.
        if not self._trains and (in_training_mode or self._has_changed):
            self._trains = True
            _native.optimizer_built(False)
        return self._trains and self._passes % self._passes_a_step == 0

    def _was_updated(self, parameter: Any) -> bool:
        version = self._versions.get(parameter._cdata)
        if version is None:
            # A module's parameter belongs to another of its heads. A plain tensor has replaced the last one.
            return not isinstance(parameter, torch.nn.Parameter)
        self._has_changed |= parameter._version != version
        # An update through `.data` leaves the version as it was, but the gradient is cleared after it.
        return parameter._version != version or parameter.grad is None


def _has_other_steps() -> bool:
    """The user marks steps, or an optimizer was built before otelprof started."""
    classes = [torch.optim.Optimizer]
    for each in classes:
        classes += each.__subclasses__()
    return not _native.automatic_step() or any(hasattr(each.step, "hooked") for each in classes)


def _find_parameter(outputs: Any, known: Container[int]) -> Any:
    """The one nearest to the loss, or else any tensor that takes a gradient."""
    nodes: collections.deque[Any] = collections.deque(getattr(output, "grad_fn", None) for output in outputs)
    leaf = None
    for _ in range(_MAX_NODES):
        if not nodes:
            break
        node = nodes.popleft()
        if type(node).__name__ == "AccumulateGrad":
            leaf = node.variable
            if isinstance(leaf, torch.nn.Parameter) or leaf._cdata in known:
                break
        elif node is not None:
            nodes.extend(following for following, _ in node.next_functions)
    return leaf
