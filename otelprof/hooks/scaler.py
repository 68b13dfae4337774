"""Steps that `GradScaler` skips, in which no optimizer runs."""

import contextlib

import torch

from otelprof import _native
from otelprof.hooks.patch import Around, Target, patched


def install(undo: contextlib.ExitStack, target: Target) -> None:
    undo.enter_context(patched(torch.amp.GradScaler, "update", _end_step))


def _end_step(*_: object, **__: object) -> Around:
    _result, error = yield
    if error is None:
        _native.scaler_updated()
