"""A step of DeepSpeed's engine. ZeRO steps its optimizer once for each group of parameters."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from otelprof import _native
from otelprof.hooks.patch import Target, patched, when_imported

# Optimizers that step inside a range with this prefix end one training step, when the range ends.
_RANGE = "Optimizer.step#DeepSpeedEngine.step"


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("deepspeed.runtime.engine", undo, functools.partial(_patch, undo))


def _patch(undo: contextlib.ExitStack, module: ModuleType) -> None:
    undo.enter_context(patched(module.DeepSpeedEngine, "_take_model_step", _wrap))


def _wrap(take_step: Callable[..., Any]) -> Callable[..., Any]:
    def take_as_one_step(engine: object, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return take_step(engine, *args, **kwargs)
        try:
            _native.begin_range(id(engine), _RANGE)
            result = take_step(engine, *args, **kwargs)
            # The engine also counts a step that it skips after an overflow.
            _native.end_training_step(id(engine))
            return result
        finally:
            _native.end_range(id(engine), _RANGE)

    return take_as_one_step
