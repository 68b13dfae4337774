"""User ranges, where there is no probe to see them. torch opens its own through this class too."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch.autograd.profiler import record_function
from torch.compiler import is_dynamo_compiling

from otelprof import _native
from otelprof.hooks.patch import patched


def install(
    undo: contextlib.ExitStack, on_begin: Callable[[Any], None], on_end: Callable[[Any], None]
) -> None:
    undo.enter_context(patched(record_function, "__enter__", functools.partial(_wrap_enter, on_begin)))
    undo.enter_context(patched(record_function, "__exit__", functools.partial(_wrap_exit, on_end)))


def _wrap_enter(on_begin: Callable[[Any], None], enter: Callable[..., Any]) -> Callable[..., Any]:
    def enter_and_notify(self: Any) -> Any:
        entered = enter(self)
        if not is_dynamo_compiling():
            _native.begin_range(id(self), str(self.name))
            on_begin(self)
        return entered

    return enter_and_notify


def _wrap_exit(on_end: Callable[[Any], None], leave: Callable[..., Any]) -> Callable[..., Any]:
    def leave_and_notify(self: Any, *error: object) -> Any:
        left = leave(self, *error)
        if not is_dynamo_compiling():
            _native.end_range(id(self), str(self.name))
            on_end(self)
        return left

    return leave_and_notify
