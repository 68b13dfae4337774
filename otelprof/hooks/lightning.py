"""Step numbers, batches and validation of Lightning's `Trainer`."""

import contextlib
import functools
from types import ModuleType
from typing import Any

from otelprof import _native
from otelprof.hooks import batches
from otelprof.hooks.patch import Target, in_phase, patched, when_imported


def install(undo: contextlib.ExitStack, target: Target) -> None:
    # It is released under both names.
    for package in ("lightning.pytorch", "pytorch_lightning"):
        when_imported(package, undo, functools.partial(_patch, undo))


def _patch(undo: contextlib.ExitStack, package: ModuleType) -> None:
    for owner, name, hook in (
        (package.strategies.Strategy, "on_train_batch_start", _on_batch),
        (package.loops._EvaluationLoop, "run", in_phase("eval", lambda loop: loop.trainer.state.fn == "fit")),
    ):
        undo.enter_context(patched(owner, name, hook))


def _on_batch(strategy: Any, batch: object, *_: object, **__: object) -> None:
    _native.number_step(0, strategy.lightning_module.global_step, True)
    batches.count(batch)
