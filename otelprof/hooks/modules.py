"""What the native tracer of deep steps asks of Python. None of it runs for each op or call."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any

import torch

from otelprof import _native
from otelprof.core import log, signals
from otelprof.hooks.patch import Target, never_compiled


def install(undo: contextlib.ExitStack, target: Target) -> None:
    _native.trace_with(TracerHelper(target.interpreter))
    undo.callback(_native.trace_with, None)


class TracerHelper:
    def __init__(self, interpreter: _native.Interpreter) -> None:
        self.is_users = interpreter.is_users
        self.module_call = torch.nn.Module._call_impl.__code__
        # By id, because a module can define its own equality.
        self._models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @never_compiled
    def saw_model(self, model: object) -> None:
        self._models[id(model)] = model

    @never_compiled
    def saw_optimizer(self, optimizer: object) -> None:
        self._optimizers[id(optimizer)] = optimizer

    @never_compiled
    def footprint(self) -> tuple[int, int, int]:
        """Bytes of parameters, gradients and optimizer state. Snapshot parameters are found in models."""
        optimizers = list(self._optimizers.values())
        parameters = [p for each in optimizers for group in each.param_groups for p in group["params"]]
        for model in list(self._models.values()):
            parameters += model.parameters()
        with torch._C.DisableTorchFunction():
            gradients = (parameter.grad for parameter in parameters if parameter.is_leaf)
            state = _tensors_in([each.state for each in optimizers])
            return _bytes_of(parameters), _bytes_of(gradients), _bytes_of(state)

    @never_compiled
    def raised_by_us(self, error: BaseException, stack: TracebackType | None) -> bool:
        """False if one of the job's signal handlers raised it while our code was running."""
        return isinstance(error, Exception) and not signals.came_from_handler(error.with_traceback(stack))

    def fail(self, message: str) -> None:
        with log.contained("tracing modules and call sites"):
            raise RuntimeError(message)


def _tensors_in(value: object) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each)


def _bytes_of(tensors: Iterable[Any]) -> int:
    # Of a DTensor, this rank's shard.
    distinct = {id(t): getattr(t, "_local_tensor", t) for t in tensors if t is not None}.values()
    # Measuring a sparse tensor takes ops, which would show in the trace.
    return sum(t.numel() * t.element_size() for t in distinct if t.layout is torch.strided)
