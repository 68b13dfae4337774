"""The end of a training step."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from otelprof import _native
from otelprof.hooks.patch import patched


def install(undo: contextlib.ExitStack) -> None:
    undo.enter_context(register_optimizer_step_post_hook(_after_step))
    undo.enter_context(patched(torch.optim.Optimizer, "__init__", _wrap_init))


@torch._disable_dynamo
def _after_step(optimizer: object, args: object, kwargs: object) -> None:
    _native.optimizer_stepped(optimizer)


def _wrap_init(init: Callable[..., None]) -> Callable[..., None]:
    def init_and_tell(*args: Any, **kwargs: Any) -> None:
        if is_dynamo_compiling():
            return init(*args, **kwargs)
        # Before, because the first optimizer spends seconds on imports; after, to end start-up.
        _native.optimizer_built()
        init(*args, **kwargs)
        return _native.optimizer_built()

    return init_and_tell
