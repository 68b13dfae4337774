"""Records ops where there is no probe: now and then, torch.profiler records one training step.

A profiler can be stopped only by the thread that started it, so windows belong to the main thread.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from otelprof import _native
from otelprof.core import log
from otelprof.core.options import Options
from otelprof.hooks import profiler, ranges
from otelprof.hooks.patch import never_compiled
from otelprof.ingest import results

_WARM_UP_STEPS = 2
_LEAST_PAUSE_SECONDS = 30
# A window's events pile up until it closes.
_LONGEST_SECONDS = 5
_RETRY_SECONDS = 1
# What recording may have added to a step, as a share of it.
_RECORDING_SHARE = 0.4


@functools.cache
def _cut_short_at_forks() -> list["Windows"]:
    """A child would inherit the running profiler, and never stop it.

    Python cannot withdraw such a handler.
    """
    installed: list[Windows] = []

    def before_fork() -> None:
        for each in installed:
            each.cut_short()

    os.register_at_fork(before=before_fork)
    return installed


class Windows:
    def __init__(
        self, options: Options, engine: _native.Engine, take: Callable[[_native.Profile, None], None]
    ) -> None:
        self._options = options
        self._take = take
        self._engine = engine
        self._open: Any = None
        self._opened_at = 0.0
        self._due = 0.0 if options.level != "steps" else float("inf")
        self._steps = 0
        self._requested = 0
        self._switching = False
        self._lock = threading.Lock()
        self._other_profiler = False
        # The job has started its own profiler on another thread, which took Kineto from the open window.
        self._preempted = False
        # Those that began in the open window, and have not ended.
        self._ranges: dict[int, Any] = {}

    def install(self, undo: contextlib.ExitStack) -> None:
        with log.contained("recording ranges and ops"):
            ranges.install(undo, self._range_began, self._range_ended)
            profiler.install(undo, self._other_profiler_starts, self._other_profiler_stopped)
        _cut_short_at_forks().append(self)
        undo.callback(_cut_short_at_forks().remove, self)
        undo.callback(self._uninstall)

    @never_compiled
    def cut_short(self) -> None:
        if self._open is not None and self._may_switch():
            with self._switch():
                self._close(whole=False)

    def _uninstall(self) -> None:
        self.cut_short()
        if self._open is not None:
            self._engine.call_on_main_thread(self.cut_short, 0)

    @never_compiled
    def _cut_if_overdue(self) -> None:
        if time.monotonic() - self._opened_at >= _LONGEST_SECONDS:
            self.cut_short()
        if self._open is not None:
            self._engine.call_on_main_thread(self._cut_if_overdue, _RETRY_SECONDS)

    def _may_switch(self) -> bool:
        # A backward pass works on a copy of the thread's profiler state.
        busy = self._switching or _native.in_backward() or (self._preempted and self._other_profiler)
        return _on_main_thread() and not busy

    def _range_began(self, range: Any) -> None:
        if self._open is not None and _on_main_thread():
            self._ranges[id(range)] = range

    def _range_ended(self, range: Any) -> None:
        self._ranges.pop(id(range), None)
        if not str(range.name).startswith("Optimizer.step#") or not self._may_switch():
            return
        # With several optimizers, only the last one ends the step.
        if (steps := self._engine.completed_steps()) is None or steps == self._steps:
            return
        self._steps = steps
        self._requested = self._engine.channel().take_capture() or self._requested
        wanted = self._requested > 0 or (self._steps >= _WARM_UP_STEPS and time.monotonic() >= self._due)
        if self._open is not None:
            with self._switch():
                self._close(whole=not self._preempted)
        elif wanted and not self._other_profiler and not torch.autograd._profiler_enabled():
            with self._switch():
                self._begin()

    @contextlib.contextmanager
    def _switch(self) -> Iterator[None]:
        self._switching = True
        self._due = float("inf")
        _native.perturb_step()
        try:
            with self._lock, log.contained("recording ops"):
                yield
        finally:
            self._switching = False

    def _begin(self) -> None:
        if self._other_profiler:
            return
        deep = self._requested > 0 or self._options.level == "deep"
        self._requested = max(self._requested - 1, 0)
        window = torch.autograd.profiler.profile(use_kineto=True, record_shapes=deep, with_flops=deep)
        window.__enter__()
        self._open, self._opened_at = window, time.monotonic()
        self._engine.call_on_main_thread(self._cut_if_overdue, _LONGEST_SECONDS)

    def _close(self, whole: bool) -> None:
        window, self._open = self._open, None
        closing_at = time.monotonic()
        # If these ranges ended later, under another profiler, they would write into this one's freed events.
        while self._ranges:
            torch.ops.profiler._record_function_exit._RecordFunction(self._ranges.popitem()[1].record)
        if self._preempted:
            # Stopping crashes unless Kineto has a trace to stop.
            self._preempted = False
            window._prepare_trace()
        window.__exit__(None, None, None)
        if whole:
            self._take(results.profile_of(window), None)
        cost = time.monotonic() - closing_at + _RECORDING_SHARE * (closing_at - self._opened_at)
        self._engine.charge(int(cost * 1e9))
        if self._options.level != "steps":
            self._due = time.monotonic() + max(2 * cost / self._options.budget, _LEAST_PAUSE_SECONDS)

    def _other_profiler_starts(self) -> None:
        if self._switching and _on_main_thread():
            return
        self.cut_short()
        with self._lock:
            self._other_profiler, self._preempted = True, self._open is not None

    def _other_profiler_stopped(self) -> None:
        if not (self._switching and _on_main_thread()):
            self._other_profiler = False


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
