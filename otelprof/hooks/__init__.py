"""The seams in torch's Python that mark steps and phases. Each has a contract test."""

import contextlib

from otelprof import log
from otelprof.hooks import (
    backward,
    checkpoint,
    compilation,
    distributed,
    evaluation,
    garbage,
    modules,
    optimizer,
    scaler,
    shortcut,
    threads,
)
from otelprof.hooks.patch import Target

__all__ = ["Target", "install"]


def install(undo: contextlib.ExitStack, target: Target) -> None:
    """A seam that a release of torch has moved costs its own phase and no more."""
    for hook in (
        optimizer,
        backward,
        scaler,
        garbage,
        compilation,
        evaluation,
        checkpoint,
        modules,
        shortcut,
        distributed,
        threads,
    ):
        with log.contained(f"the {hook.__name__.rpartition('.')[2]} hook"):
            hook.install(undo, target)
