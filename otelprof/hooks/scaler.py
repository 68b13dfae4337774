"""Steps that `GradScaler` skips, in which no optimizer runs."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from otelprof import _native
from otelprof.hooks.patch import Target, patched


def install(undo: contextlib.ExitStack, target: Target) -> None:
    undo.enter_context(patched(torch.amp.GradScaler, "update", _wrap_update))


def _wrap_update(update: Callable[..., None]) -> Callable[..., None]:
    def update_and_end_step(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        if not is_dynamo_compiling():
            _native.scaler_updated()

    return update_and_end_step
