"""Step numbers, batches and evaluation of the `Trainer` in transformers, on which TRL builds."""

import contextlib
import functools
from types import ModuleType
from typing import Any

from otelprof import _native
from otelprof.hooks import batches
from otelprof.hooks.patch import Target, in_phase, patched, when_imported


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("transformers.trainer", undo, functools.partial(_patch, undo))


def _patch(undo: contextlib.ExitStack, module: ModuleType) -> None:
    for owner, name, hook in (
        (module.CallbackHandler, "on_step_begin", _number),
        # Subclasses often replace `training_step`, but this too is given each batch.
        (module.Trainer, "floating_point_ops", _count),
        (module.Trainer, "evaluate", in_phase("eval", lambda trainer: trainer.is_in_train)),
    ):
        undo.enter_context(patched(owner, name, hook))


def _number(handler: object, args: object, state: Any, *_: object, **__: object) -> None:
    # The trainer logs and saves a step under the count that it has once the step is done.
    _native.number_step(0, state.global_step + 1, True)


def _count(trainer: Any, inputs: object, *_: object, **__: object) -> None:
    if trainer.is_in_train:
        batches.count(inputs)
