"""Work that a request hands to another thread stays with that request."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from otelprof import _native
from otelprof.core import context
from otelprof.hooks.patch import Around, Target, never_compiled, patched, with_hook


class _Request(NamedTuple):
    step: int = 0
    span: Callable[[], context.SpanContext | None] | None = None
    # As `DataParallel` hands each replica to a thread.
    from_model: bool = False

    @classmethod
    def current(cls) -> "_Request":
        step = context.marked_step() or _native.running_step()
        return cls(step, context.for_another_thread(), _native.in_model_call())

    def join(self) -> None:
        context.this_thread.handed_span = self.span
        context.this_thread.only_helps = self.from_model and not self.step
        if self.step:
            _native.take_turn(self.step, _native.Turn.JOINS)

    def leave(self) -> None:
        _Request().join()
        if self.step:
            _native.take_turn(self.step, _native.Turn.LEAVES)

    @never_compiled
    def serve(self, /, *_: object, **__: object) -> Around:
        self.join()
        try:
            yield
        finally:
            self.leave()


def install(undo: contextlib.ExitStack, target: Target) -> None:
    starting: weakref.WeakKeyDictionary[threading.Thread, _Request] = weakref.WeakKeyDictionary()

    def note_start(thread: Any) -> None:
        # A pool's threads go on to serve other requests. So may one whose class has a loop of its own.
        function = getattr(thread, "_target", None)
        is_one_task = (
            function is not None and getattr(function, "__module__", "") != "concurrent.futures.thread"
        )
        if is_one_task and any(request := _Request.current()):
            starting[thread] = request

    def note_started(thread: threading.Thread) -> None:
        if starting and (request := starting.pop(thread, None)):
            request.join()

    undo.enter_context(patched(threading.Thread, "start", note_start))
    # A new thread calls this itself, before it runs its function.
    undo.enter_context(patched(threading.Thread, "_set_native_id", note_started))
    # `asyncio.to_thread` and `run_in_executor` call this.
    undo.enter_context(patched(ThreadPoolExecutor, "submit", _hand_over))


def _hand_over(pool: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Around:
    # A subclass may send the function to another interpreter, where a hook cannot go.
    if type(pool) is ThreadPoolExecutor and any(request := _Request.current()):
        yield (pool, with_hook(function, request.serve, "following requests to threads"), *args), kwargs
