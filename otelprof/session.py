"""One stretch of recording in one process."""

import contextlib
import time

import torch

from otelprof import _native, hooks, log
from otelprof.export.standard import Settings
from otelprof.options import Options
from otelprof.report import Ledger, Report
from otelprof.sources import probe
from otelprof.watcher import Watcher

# Leaves time within the promised 5 s to write the summary.
_FLUSH_SECONDS = 4.0


class Session:
    """Records from the moment it is made, but has no thread, port or file until it wakes.

    The engine wakes it when the process shows that it runs a model.
    """

    def __init__(self, options: Options, settings: Settings) -> None:
        self.settings = settings
        self.ledger = Ledger()
        self.is_being_traced = torch.compiler.is_dynamo_compiling
        self._probe = probe.load()
        # The engine borrows this reference.
        self._on_wake = self._start_watcher
        self._engine = _native.Engine(
            self._probe, options, settings.limits, settings.launcher, settings.exports_traces, self._on_wake
        )
        self._watcher = Watcher(self._engine, options, settings, self.ledger)
        self._hooks = contextlib.ExitStack()
        hooks.install(self._hooks)

    def _start_watcher(self) -> None:
        with log.contained("exporting"):
            self._watcher.start()

    def wake(self) -> None:
        self._engine.wake()
        self._watcher.wait_until_exporting()

    def report(self) -> Report | None:
        return self._watcher.report()

    def stop(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        self._hooks.close()
        self._engine.stop()
        self._watcher.stop(deadline)

    def abandon(self) -> None:
        """In a forked child: let go of what is the parent's, touching none of its locks."""
        if _native.may_switch_callbacks():
            self._probe.observe_nothing()
        self._hooks.close()
        self._watcher.abandon()
