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

from otelprof import _native, failures, identity, log, processes, steps
from otelprof.errors import OptionError, ProbeError
from otelprof.hooks.patch import patched
from otelprof.options import Options
from otelprof.session import InheritedLock, LiveSession, Session
from otelprof.settings import Settings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from prometheus_client.registry import Collector

_lock = threading.RLock()
_session: Session | None = None
# Makes a session like the running one, for a child.
_make_session: Callable[[str], Session] | None = None
# The run that a forked child joins.
_inherited_run_id: str | None = None
_process_hooks = contextlib.ExitStack()
_probe_failed = False


def start(*, span_exporter: "SpanExporter | None" = None, **options: object) -> None:
    """Start recording. Options win over the environment, and replace those of an earlier start.

    Raises `OptionError` for a wrong option, and `ProbeError` if the probe cannot be built.
    """
    with _lock:
        resolved = resolve(options, span_exporter)
        try:
            _start(LiveSession, *resolved)
            if _session is not None:
                _session.start_exporting()
        except BaseException:
            stop()
            raise


def start_unattended() -> None:
    """Start from the environment. Nothing that is wrong with it may stop the job."""
    try:
        with _lock:
            _start(_with_or_without_probe, *resolve({}, None))
    except OptionError as error:
        log.say(f"{error}. The job runs without otelprof")


def resolve(options: dict[str, object], span_exporter: "SpanExporter | None") -> tuple[Options, Settings]:
    if span_exporter is not None and not callable(getattr(span_exporter, "export", None)):
        raise OptionError.of("span_exporter", span_exporter, "an OpenTelemetry SDK SpanExporter")
    return Options.resolve(options), Settings.from_environment(span_exporter)


def session_for_profiles(options: Options, settings: Settings) -> Session | None:
    """The running session, or a new one that records nothing itself."""
    with _lock:
        if _session is None and not settings.disabled:
            _adopt(Session.for_profiles(options, settings, _run_id()))
            _flush_at_exit()
        return _session


def stop() -> None:
    """Stop recording and flush, for at most 5 seconds. Does nothing if otelprof is off."""
    _stop(None)


@contextlib.contextmanager
def profile(*, span_exporter: "SpanExporter | None" = None, **options: object) -> Iterator[None]:
    """Record a block, as between `start` and `stop`."""
    start(span_exporter=span_exporter, **options)
    try:
        yield
    finally:
        _stop(sys.exc_info()[1])


def collector() -> "Collector":
    """otelprof's metrics for the application's own registry: `REGISTRY.register(otelprof.collector())`."""
    from otelprof.export.prometheus import MetricsCollector

    return MetricsCollector(lambda: session.report() if (session := _session) else None)


def _run_id() -> str:
    return _inherited_run_id or identity.launch_id()


def _with_or_without_probe(options: Options, settings: Settings, run_id: str) -> Session:
    global _probe_failed
    try:
        return LiveSession(options, settings, run_id, without_probe=_probe_failed)
    except InheritedLock:
        raise
    except ProbeError as error:
        # Each forked child would otherwise try the compiler again.
        _probe_failed = True
        log.say(f"{error}. Until then, ops come only from short, rare torch.profiler windows")
        return LiveSession(options, settings, run_id, without_probe=True)


def _start(kind: Callable[[Options, Settings, str], Session], options: Options, settings: Settings) -> None:
    global _make_session
    stop()
    if settings.disabled or processes.is_helper():
        return
    make_session = functools.partial(kind, options, settings)
    if not processes.is_being_spawned():
        _adopt(make_session(_run_id()))
    _make_session = make_session
    _process_hooks.enter_context(patched(BaseProcess, "_bootstrap", _wrap_bootstrap))
    _process_hooks.enter_context(patched(BaseProcess, "start", processes.noting_start))
    _flush_at_exit()


def _flush_at_exit() -> None:
    atexit.register(_at_exit)
    _process_hooks.callback(atexit.unregister, _at_exit)
    if multiprocessing.parent_process() is not None:
        # A forked child of multiprocessing never runs `atexit`.
        _process_hooks.callback(multiprocessing.util.Finalize(None, _at_exit, exitpriority=0).cancel)


def _adopt(session: Session | None) -> None:
    global _session
    _session = session
    steps.session = session if isinstance(session, LiveSession) else None


def _stop(error: BaseException | None) -> None:
    global _make_session
    with _lock:
        session, _make_session = _session, None
        _adopt(None)
        _process_hooks.close()
        if session is not None:
            with log.contained("the final flush"):
                normally = False
                try:
                    normally = not failures.record(_native.automatic_step(), error)
                finally:
                    session.stop(normally)
            log.forget_topics()


def _at_exit() -> None:
    _stop(_unhandled_exception() or sys.exc_info()[1])


def _unhandled_exception() -> BaseException | None:
    """Test runners and interactive prompts leave exceptions that they have caught in the same place."""
    stack = getattr(sys, "last_traceback", None)
    reached_the_top = stack is not None and stack.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return getattr(sys, "last_value", None) if reached_the_top else None


def _start_in_child() -> None:
    if _session is None and _make_session is not None:
        with log.contained("profiling"):
            try:
                _adopt(_make_session(_run_id()))
            except InheritedLock as error:
                log.say_once("fork", f"{error}, so it is not recorded")


def _after_fork() -> None:
    global _lock, _inherited_run_id
    _lock = threading.RLock()
    log.forget_topics()
    if _session is not None:
        _inherited_run_id = _session.identity.run_id
        with log.contained("profiling"):
            _session.abandon()
        _adopt(None)
        if not processes.is_starting_loader_worker():
            _start_in_child()


def _wrap_bootstrap(bootstrap: Callable[..., int]) -> Callable[..., int]:
    """In a child of multiprocessing, this is the first place that knows what the child is for."""

    def bootstrap_profiled(process: BaseProcess, *args: Any, **kwargs: Any) -> int:
        if processes.is_loader_worker(process):
            stop()
            return bootstrap(process, *args, **kwargs)
        run = process.run

        def run_then_flush() -> None:
            # The job may pickle this object, and a closure cannot be pickled.
            del process.run
            try:
                _start_in_child()
                run()
            finally:
                _stop(sys.exc_info()[1])

        process.run = run_then_flush  # type: ignore[method-assign]
        return bootstrap(process, *args, **kwargs)

    return bootstrap_profiled


os.register_at_fork(after_in_child=_after_fork)
