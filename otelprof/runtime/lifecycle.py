"""When a process records: from a start to a stop or its exit, and again in children that train."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from otelprof import _native
from otelprof.core import identity, log, processes
from otelprof.core.errors import InheritedLock, OptionError, ProbeError
from otelprof.core.options import Options
from otelprof.core.settings import Settings
from otelprof.runtime import failures

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from prometheus_client.registry import Collector

    from otelprof.hooks.patch import Around
    from otelprof.runtime.session import Recorded, Session


_RAY_RUNNER = "ray.train.v2._internal.execution.worker_group.thread_runner"


class Lifecycle:
    """Owns the process's session. Sessions need torch, so they are imported only at a start."""

    def __init__(self) -> None:
        self.session: Session | None = None
        self.last_recorded: Recorded | None = None
        self._lock = threading.RLock()
        # Makes a session like the running one, for a child.
        self._make_session: Callable[[], Session] | None = None
        # The run that a forked child joins.
        self._inherited_run_id: str | None = None
        self._process_hooks = contextlib.ExitStack()
        self._probe_failed = False
        self._is_starting_loader_worker = threading.local()
        self._has_children = self._is_forked = False
        # Python discards an exception that arrives in one of these handlers. So none in the parent runs
        # Python, and the child's signals wait.
        os.register_at_fork(before=functools.partial(setattr, self, "_has_children", True))
        for handler in (_native.hold_signals, self._after_fork, _native.release_signals):
            os.register_at_fork(after_in_child=handler)

    def start(self, options: Options, settings: Settings, needs_probe: bool) -> None:
        # Under `OTELPROF=1` this import starts a session, which must not find our modules half imported.
        import torch  # noqa: F401

        from otelprof.hooks.patch import patched, when_imported

        with self._lock:
            self.stop()
            if settings.disabled or processes.is_helper():
                return
            make_session = functools.partial(self._live_session, options, settings, needs_probe)
            if not processes.is_being_spawned():
                self.session = make_session()
            self._make_session = make_session
            self._process_hooks.enter_context(patched(BaseProcess, "_bootstrap", self._before_bootstrap))
            self._process_hooks.enter_context(patched(BaseProcess, "start", self._note_start))
            when_imported(_RAY_RUNNER, self._process_hooks, self._patch_ray)
            self._stop_at_exit()

    def session_for_profiles(self, options: Options, settings: Settings) -> "Session | None":
        """The running session, or a new one that records nothing itself."""
        import torch  # noqa: F401

        from otelprof.runtime.session import Session

        with self._lock:
            if self.session is None and not settings.disabled:
                self.session = Session.for_profiles(options, settings, self._run_id())
                self._stop_at_exit()
            return self.session

    def stop(self, error: BaseException | None = None) -> None:
        with self._lock:
            session, self.session, self._make_session = self.session, None, None
            self._process_hooks.close()
            if session is not None:
                with log.contained("the final flush"):
                    normally = False
                    try:
                        normally = not failures.record(_native.automatic_step(), error, unless_known=True)
                    finally:
                        session.stop(normally, self._has_children)
                    self.last_recorded = session.recorded()
                log.forget_topics()

    def _run_id(self) -> str:
        return self._inherited_run_id or identity.first_run_id()

    def _live_session(self, options: Options, settings: Settings, needs_probe: bool) -> "Session":
        from otelprof.runtime.session import LiveSession

        try:
            return LiveSession(options, settings, self._run_id(), self._probe_failed and not needs_probe)
        except ProbeError as error:
            if needs_probe or isinstance(error, InheritedLock):
                raise
            # Each forked child would otherwise try the compiler again.
            self._probe_failed = True
            log.say(f"{error}. Until then, ops come only from short, rare torch.profiler windows")
            return LiveSession(options, settings, self._run_id(), without_probe=True)

    def _stop_at_exit(self) -> None:
        from otelprof.runtime import departures

        def at_exit() -> None:
            self.stop(_unhandled_exception() or sys.exc_info()[1])

        atexit.register(at_exit)
        self._process_hooks.callback(atexit.unregister, at_exit)
        if multiprocessing.parent_process() is not None:
            # A forked child of multiprocessing never runs `atexit`.
            self._process_hooks.callback(multiprocessing.util.Finalize(None, at_exit, exitpriority=0).cancel)
        departures.install(self._process_hooks, self._announce, lambda: self._is_forked)

    def _announce(self, departure: _native.Departure) -> None:
        with log.contained("the final flush"):
            if departure == _native.Departure.NONE:
                self._start_again()
            # A child that was forked by a library in C still has its parent's session.
            if (session := self.session) and session.identity.pid == os.getpid():
                session.announce(departure)
                if departure == _native.Departure.FINISHES and session.exports_on_a_thread():
                    self.session = None
                    session.stop(normally=True)

    def _start_again(self) -> None:
        """In a child, or after an `exec` that has failed."""
        if self.session is None and self._make_session is not None:
            with log.contained("profiling"):
                try:
                    self.session = self._make_session()
                    if self._is_forked:
                        self.session.was_inherited()
                except InheritedLock as error:
                    log.say_once("fork", f"{error}, so it is not recorded")

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self.last_recorded, self._is_forked = None, True
        log.forget_topics()
        if parents := self.session:
            self.session, self._inherited_run_id = None, parents.identity.run_id
            with log.contained("profiling"):
                parents.abandon()
            if not getattr(self._is_starting_loader_worker, "value", False):
                self._start_again()

    def _note_start(self, process: BaseProcess) -> "Around":
        """A forked DataLoader worker must know what it is before `_after_fork` runs."""
        self._is_starting_loader_worker.value = processes.is_loader_worker(process)
        self._has_children = True
        try:
            yield
        finally:
            self._is_starting_loader_worker.value = False

    def _before_bootstrap(self, process: BaseProcess, *_: object, **__: object) -> None:
        """In a spawned child, this is the first place that knows what the child is for."""
        from otelprof.hooks import pools
        from otelprof.hooks.patch import with_hook

        def record_run() -> "Around":
            # The job may pickle this object, and a hook cannot be pickled.
            del process.run
            self._start_again()
            with log.contained("following the pool's tasks"):
                pools.watch_tasks(process)
            yield from self._stop_afterwards()

        if processes.is_loader_worker(process):
            self.stop()
        else:
            process.run = with_hook(process.run, record_run, "profiling")  # type: ignore[method-assign]

    def _stop_afterwards(self) -> "Around":
        _result, error = yield
        self.stop(error)

    def _patch_ray(self, module: Any) -> None:
        """Ray Train kills a worker whose function has ended, so the session must end with that function."""
        from otelprof.hooks.patch import patched, with_hook

        def stop_after_target(runner: object, target: Callable[[], object]) -> "Around":
            yield (runner, with_hook(target, self._stop_afterwards, "the final flush")), {}

        self._process_hooks.enter_context(patched(module.ThreadRunner, "run", stop_after_target))


def _unhandled_exception() -> BaseException | None:
    """Test runners and interactive prompts leave exceptions that they have caught in the same place."""
    stack = getattr(sys, "last_traceback", None)
    reached_the_top = stack is not None and stack.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return getattr(sys, "last_value", None) if reached_the_top else None


# The API's functions take no handle, so the process has one instance.
THIS_PROCESS = Lifecycle()


def start(*, span_exporter: "SpanExporter | None" = None, **options: object) -> None:
    """Start recording. Options win over the environment, and replace those of an earlier start.

    Raises `OptionError` for a wrong option, and `ProbeError` if the probe cannot be built.
    """
    resolved = resolve(options, span_exporter)
    try:
        THIS_PROCESS.start(*resolved, needs_probe=True)
        if session := THIS_PROCESS.session:
            session.was_started_by(sys._getframe(1))
            session.start_exporting()
    except BaseException:
        stop()
        raise


def start_from_environment() -> None:
    """A wrong variable must not stop the job, so this only logs it."""
    try:
        THIS_PROCESS.start(*resolve({}, None), needs_probe=False)
        if session := THIS_PROCESS.session:
            session.began_with_the_process()
    except OptionError as error:
        log.say(f"{error}. The job runs without otelprof")


def resolve(options: dict[str, object], span_exporter: "SpanExporter | None") -> tuple[Options, Settings]:
    if span_exporter is not None and not callable(getattr(span_exporter, "export", None)):
        raise OptionError.of("span_exporter", span_exporter, "an OpenTelemetry SDK SpanExporter")
    return Options.resolve(options), Settings.from_environment(span_exporter)


def stop() -> None:
    """Stop recording and flush, for at most 5 seconds. Does nothing if otelprof is off."""
    THIS_PROCESS.stop()


@contextlib.contextmanager
def profile(*, span_exporter: "SpanExporter | None" = None, **options: object) -> Iterator[None]:
    """Record a block, as between `start` and `stop`."""
    start(span_exporter=span_exporter, **options)
    try:
        yield
    finally:
        THIS_PROCESS.stop(sys.exc_info()[1])


def collector() -> "Collector":
    """otelprof's metrics for the application's own registry: `REGISTRY.register(otelprof.collector())`."""
    from otelprof.export.prometheus.collector import MetricsCollector

    return MetricsCollector(
        lambda: session.recorded().report() if (session := THIS_PROCESS.session) else None
    )
