"""A step of DeepSpeed's engine. ZeRO steps its optimizer once for each group of parameters."""

import contextlib
import functools
from types import ModuleType

from otelprof import _native
from otelprof.hooks.patch import Around, Target, patched, when_imported

# Optimizers that step inside a range with this prefix end one training step, when the range ends.
_RANGE = "Optimizer.step#DeepSpeedEngine.step"


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("deepspeed.runtime.engine", undo, functools.partial(_patch, undo))


def _patch(undo: contextlib.ExitStack, module: ModuleType) -> None:
    undo.enter_context(patched(module.DeepSpeedEngine, "_take_model_step", _take_as_one_step))


def _take_as_one_step(engine: object, *_: object, **__: object) -> Around:
    try:
        _native.begin_range(id(engine), _RANGE)
        _result, error = yield
        # The engine also counts a step that it skips after an overflow.
        if error is None:
            _native.end_training_step(id(engine))
    finally:
        _native.end_range(id(engine), _RANGE)
