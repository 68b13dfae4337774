"""One stretch of exporting in one process."""

import contextlib
import time

import torch
from opentelemetry.trace import SpanContext

from otelprof import _native, hooks, log
from otelprof.errors import ProbeError
from otelprof.export.standard import Settings
from otelprof.hooks import cuda
from otelprof.options import Options
from otelprof.report import Ledger, Report
from otelprof.sources import probe, windows
from otelprof.watcher import Watcher

# Leaves time within the promised 5 s to write the summary.
_FLUSH_SECONDS = 4.0


class InheritedLock(ProbeError):
    def __init__(self) -> None:
        super().__init__("this process was forked while another thread held a lock inside torch")


class Session:
    def __init__(self, pipeline: _native.Pipeline, options: Options, settings: Settings) -> None:
        self.settings = settings
        self.ledger = Ledger()
        self._pipeline = pipeline
        self._watcher = Watcher(pipeline, options, settings, self.ledger)

    @classmethod
    def for_profiles(cls, options: Options, settings: Settings) -> "Session":
        """Records nothing itself."""
        pipeline = _native.Pipeline(options, settings.limits, settings.launcher, settings.exports_traces, 1)
        session = cls(pipeline, options, settings)
        session._watcher.start()
        return session

    def wake(self) -> None:
        self._watcher.wait_until_exporting()

    def take(self, profile: _native.Profile, parent: SpanContext | None) -> None:
        replay = self._pipeline.replay(profile, parent)
        while self._pipeline.replay_step(replay):
            pass

    def report(self) -> Report | None:
        return self._watcher.report()

    def stop(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        self._pipeline.stop()
        self._watcher.stop(deadline)

    def abandon(self) -> None:
        """In a forked child: let go of what is the parent's, touching none of its locks."""
        self._watcher.abandon()


class LiveSession(Session):
    """Records from the moment it is made, but has no thread, port or file until it wakes.

    The engine wakes it when the process shows that it runs a model.
    """

    def __init__(self, options: Options, settings: Settings, without_probe: bool = False) -> None:
        self.is_being_traced = torch.compiler.is_dynamo_compiling
        self._probe = _native.Probe.absent() if without_probe else probe.load()
        if not self._probe.may_observe():
            raise InheritedLock
        # The engine borrows this reference.
        self._on_wake = self._start_watcher
        self._engine = _native.Engine(
            self._probe, options, settings.limits, settings.launcher, settings.exports_traces, self._on_wake
        )
        # After Ctrl-C, say, nobody else could stop an engine whose session was never made.
        with contextlib.ExitStack() as unless_made:
            unless_made.callback(self._engine.stop)
            super().__init__(self._engine, options, settings)
            self._hooks = contextlib.ExitStack()
            unless_made.callback(self.stop)
            self._install_hooks(options, without_probe)
            unless_made.pop_all()

    def _install_hooks(self, options: Options, without_probe: bool) -> None:
        hooks.install(self._hooks)
        if without_probe:
            stand_in = windows.Windows(options, self.take, self._engine.charge)
            self._watcher.on_tick, self._watcher.on_capture = stand_in.tick, stand_in.request
            stand_in.install(self._hooks)
        else:
            self._watcher.on_capture = self._engine.capture
            with log.contained("recording the GPU"):
                cuda.install(self._hooks, self._engine)

    def _start_watcher(self) -> None:
        with log.contained("exporting"):
            self._watcher.start()

    def wake(self) -> None:
        self._engine.wake()
        super().wake()

    def stop(self) -> None:
        self._hooks.close()
        super().stop()

    def abandon(self) -> None:
        self._hooks.close()
        super().abandon()
