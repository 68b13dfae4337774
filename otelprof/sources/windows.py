"""Ops with no probe: now and then, torch.profiler records one training step of the main thread."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from otelprof import _native, log
from otelprof.hooks import profiler, ranges
from otelprof.hooks.patch import never_compiled
from otelprof.options import Options
from otelprof.sources import results

_WARM_UP_STEPS = 2
_LEAST_PAUSE_SECONDS = 30
# A window's events pile up until it closes.
_LONGEST_SECONDS = 5
_RETRY_SECONDS = 1
# What recording may have added to a step, as a share of it.
_RECORDING_SHARE = 0.4

_installed: "list[Windows]" = []
# Their sessions were stopped from another thread while a window was open.
_leftovers: "list[Windows]" = []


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
        self._rival = False
        # A rival on another thread has taken Kineto from under the open window.
        self._robbed = False
        # Those that began in the open window, and have not ended.
        self._ranges: dict[int, Any] = {}

    def install(self, undo: contextlib.ExitStack) -> None:
        with log.contained("recording ranges and ops"):
            ranges.install(undo, self._range_began, self._range_ended)
            profiler.install(undo, self._rival_starts, self._rival_stopped)
        _installed.append(self)
        undo.callback(self._uninstall)

    @never_compiled
    def cut_short(self) -> None:
        if self._open is not None and self._may_switch():
            with self._switch():
                self._close(whole=False)

    def _uninstall(self) -> None:
        _installed.remove(self)
        self.cut_short()
        if self._open is not None:
            _leftovers.append(self)
            self._engine.call_on_main_thread(_cut_overdue, 0)

    @never_compiled
    def cut_if_overdue(self) -> None:
        if time.monotonic() - self._opened_at >= _LONGEST_SECONDS:
            self.cut_short()
        if self._open is not None:
            self._engine.call_on_main_thread(_cut_overdue, _RETRY_SECONDS)

    def _may_switch(self) -> bool:
        # A backward pass works on a copy of the thread's profiler state.
        busy = self._switching or _native.in_backward() or (self._robbed and self._rival)
        return _on_main_thread() and not busy

    @never_compiled
    def _range_began(self, range: Any) -> None:
        if self._open is not None and _on_main_thread():
            self._ranges[id(range)] = range

    @never_compiled
    def _range_ended(self, range: Any) -> None:
        self._ranges.pop(id(range), None)
        if not str(range.name).startswith("Optimizer.step#") or not self._may_switch():
            return
        self._steps += 1
        self._requested = self._engine.channel().take_capture() or self._requested
        wanted = self._requested > 0 or (self._steps >= _WARM_UP_STEPS and time.monotonic() >= self._due)
        if self._open is not None:
            with self._switch():
                self._close(whole=not self._robbed)
        elif wanted and not self._rival and not torch.autograd._profiler_enabled():
            with self._switch():
                self._begin()

    @contextlib.contextmanager
    def _switch(self) -> Iterator[None]:
        self._switching = True
        self._due = float("inf")
        _native.disturb_step()
        try:
            with self._lock, log.contained("recording ops"):
                yield
        finally:
            self._switching = False

    def _begin(self) -> None:
        if self._rival:
            return
        deep = self._requested > 0 or self._options.level == "deep"
        self._requested = max(self._requested - 1, 0)
        window = torch.autograd.profiler.profile(use_kineto=True, record_shapes=deep, with_flops=deep)
        window.__enter__()
        self._open, self._opened_at = window, time.monotonic()
        self._engine.call_on_main_thread(_cut_overdue, _LONGEST_SECONDS)

    def _close(self, whole: bool) -> None:
        window, self._open = self._open, None
        closing_at = time.monotonic()
        # Ending later, under another profiler, they would write into this one's freed events.
        while self._ranges:
            torch.ops.profiler._record_function_exit._RecordFunction(self._ranges.popitem()[1].record)
        if self._robbed:
            # Stopping crashes unless Kineto has a trace to stop.
            self._robbed = False
            window._prepare_trace()
        window.__exit__(None, None, None)
        if whole:
            self._take(results.profile_of(window), None)
        cost = time.monotonic() - closing_at + _RECORDING_SHARE * (closing_at - self._opened_at)
        self._engine.charge(int(cost * 1e9))
        if self._options.level != "steps":
            self._due = time.monotonic() + max(2 * cost / self._options.budget, _LEAST_PAUSE_SECONDS)

    def _rival_starts(self) -> None:
        if self._switching and _on_main_thread():
            return
        self.cut_short()
        with self._lock:
            self._rival, self._robbed = True, self._open is not None

    def _rival_stopped(self) -> None:
        if not (self._switching and _on_main_thread()):
            self._rival = False


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@never_compiled
def _cut_overdue() -> None:
    """A profiler can be stopped only by the thread that started it."""
    while _leftovers:
        _leftovers.pop().cut_short()
    for each in _installed:
        each.cut_if_overdue()


def _before_fork() -> None:
    """A child would inherit the profiler, and record for good."""
    for each in _installed:
        each.cut_short()


os.register_at_fork(before=_before_fork)
