"""User ranges, where there is no probe to see them. torch opens its own through this class too."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.autograd.profiler import record_function

from otelprof import _native
from otelprof.hooks.patch import Around, patched


def install(
    undo: contextlib.ExitStack, on_begin: Callable[[Any], None], on_end: Callable[[Any], None]
) -> None:
    def after_enter(range: Any) -> Around:
        _result, error = yield
        if error is None:
            _native.begin_range(id(range), str(range.name))
            on_begin(range)

    def after_exit(range: Any, *_: object) -> Around:
        yield
        _native.end_range(id(range), str(range.name))
        on_end(range)

    undo.enter_context(patched(record_function, "__enter__", after_enter))
    undo.enter_context(patched(record_function, "__exit__", after_exit))
