"""LitServe takes a request in one process and runs the model in another. The request's span goes with it."""

import contextlib
import functools
from types import ModuleType
from typing import Any

from otelprof.core import context, log
from otelprof.hooks.patch import Around, Target, patched, when_imported


class _RequestQueue:
    """Its items are tuples of a reply's address, an id, a time and a payload."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def __reduce__(self) -> Any:
        """A worker is given the queue itself."""
        return self._queue.__reduce__()

    def put(self, item: Any, *args: Any, **kwargs: Any) -> Any:
        with log.contained("following LitServe's requests"):
            if type(item) is tuple and len(item) == 4 and type(item[2]) is float:
                time = context.TimeWithSpan(item[2])
                time.span = context.current()
                item = (*item[:2], time, item[3])
        return self._queue.put(item, *args, **kwargs)


def install(undo: contextlib.ExitStack, target: Target) -> None:
    when_imported("litserve.server", undo, functools.partial(_patch, undo))


def _patch(undo: contextlib.ExitStack, module: ModuleType) -> None:
    undo.enter_context(patched(module.LitServer, "_get_request_queue", _carry_spans))


def _carry_spans(*_: object, **__: object) -> Around:
    queue, _error = yield
    # Only a manager's queue pickles its items, and is pickled through its own `__reduce__`.
    return _RequestQueue(queue) if hasattr(queue, "_callmethod") else None
