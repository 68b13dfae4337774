"""Evaluation begins with `Module.train(False)`. The engine finds where it ends."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from otelprof import _native
from otelprof.hooks.patch import Target, patched


def install(undo: contextlib.ExitStack, target: Target) -> None:
    undo.enter_context(patched(torch.nn.Module, "train", _wrap_train))


def _wrap_train(train: Callable[..., Any]) -> Callable[..., Any]:
    def train_and_notify(self: object, mode: bool = True) -> Any:
        if not is_dynamo_compiling():
            _native.set_evaluating(mode is False)
        return train(self, mode)

    return train_and_notify
