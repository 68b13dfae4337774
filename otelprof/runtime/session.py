"""One stretch of recording and exporting in one process."""

import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

import otelprof
from otelprof import _native, hooks
from otelprof.core import cgroup, context, identity, log, processes, set_up
from otelprof.core.context import SpanContext
from otelprof.core.errors import InheritedLock
from otelprof.core.identity import Identity
from otelprof.core.job import Job
from otelprof.core.options import Options
from otelprof.core.requests import Requests
from otelprof.core.settings import Settings
from otelprof.hooks import cuda, notebook, profiling
from otelprof.hooks.patch import Target
from otelprof.runtime import autostart, failures, launch, probe, windows

if TYPE_CHECKING:
    from otelprof.daemon.exporter import ExporterThread
    from otelprof.export.report import Report

# The manual promises 5 s.
_LONGEST_WAIT_SECONDS = 4.8
# The manual promises 2 s. Only the start of a new exporter takes more than a few milliseconds.
_LONGEST_DEPARTURE_NS = 2 * 10**9
_POLL_SECONDS = 0.002


@dataclasses.dataclass(frozen=True)
class Recorded:
    """A session's figures, still encoded, so that a job which never reads them imports nothing for them."""

    identity: Identity
    totals: str
    export_counts: bytes

    def report(self) -> "Report":
        from otelprof.export.report import ExportCounts

        return ExportCounts(self.export_counts).report(self.identity, self.totals, ended_normally=False)


def _exporter_command(options: Options, settings: Settings) -> launch.Command | None:
    return launch.exporter_command(settings) if options.exporter == "process" else None


class Session:
    # It records the job itself, and not only profiles that it is given.
    is_live = False

    def __init__(self, pipeline: _native.Pipeline, options: Options, settings: Settings, run_id: str) -> None:
        """`run_id` serves unless the user or another rank has named the run."""
        self.is_being_traced = torch.compiler.is_dynamo_compiling
        self.pipeline = pipeline
        self.settings = settings
        self.identity = Identity.of_this_process(
            options.run_id or run_id, options.peak_flops, options.peak_bandwidth
        )
        self._run_is_named = bool(options.run_id)
        self._knows_application = False
        self._requests: Requests | None = Requests()
        self._job: Job = {
            "identity": {},
            "dir": str(options.dir),
            "upload": options.upload,
            "library_path": launch.library_path(),
            "oom_kills": cgroup.oom_kills(),
            "ended_normally": False,
            "root_pid": 0,
            "table_requests": 0,
        }
        self._thread: ExporterThread | None = None
        self.identify()

    @classmethod
    def for_profiles(cls, options: Options, settings: Settings, run_id: str) -> "Session":
        """Records nothing itself."""
        command = _exporter_command(options, settings)
        session = cls(_native.Pipeline(options, settings, command, 1), options, settings, run_id)
        if command is None:
            session._export_on_a_thread()
        return session

    def identify(self) -> None:
        """The process may have learnt its rank."""
        self.identity = self.identity.with_current_rank()
        if not self._run_is_named and self.identity.world_size > 1 and not identity.may_yet_join_a_group():
            self._run_is_named = True
            is_exporting = self.pipeline.channel().stage != _native.Stage.UNWANTED
            run_id = identity.agreed_run_id(self.identity.run_id, is_exporting)
            self.identity = dataclasses.replace(self.identity, run_id=run_id)
        self._describe()

    def parent_span(self) -> SpanContext | None:
        """The application's current span, whose service name otelprof's spans then share."""
        parent = context.current()
        if parent is not None and not self._knows_application:
            self._knows_application = True
            with log.contained("reading the application's service name"):
                service = identity.clean(context.service_name())
                self.identity = dataclasses.replace(self.identity, application_service=service)
                self._describe()
        if parent is not None and (requests := self._requests):
            with log.contained("timing requests"):
                return requests.with_times(parent)
            self._requests = None
        return parent

    def _describe(self) -> None:
        self._job["identity"] = dataclasses.asdict(self.identity)
        self.pipeline.describe(json.dumps(self._job))

    def _export_on_a_thread(self) -> None:
        # Imported on the job's thread, so that no import is half done on ours when the job forks.
        from otelprof.daemon.exporter import ExporterThread

        self._thread = ExporterThread(self.pipeline.channel(), self.settings)
        self._thread.start()

    def start_exporting(self) -> None:
        """Returns once the port is open.

        The port depends on the rank, so a process that does not know its rank yet opens it later.
        """
        self.pipeline.wake()
        if not identity.may_yet_join_a_group():
            self.pipeline.start_exporter()
            channel, deadline = self.pipeline.channel(), time.monotonic() + _LONGEST_WAIT_SECONDS
            while channel.stage.value < _native.Stage.SERVING.value and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)

    def take(self, profile: _native.Profile, parent: SpanContext | None) -> None:
        self.pipeline.wake()
        replay = self.pipeline.replay(profile, parent)
        while self.pipeline.replay_step(replay):
            pass

    def recorded(self) -> Recorded:
        return Recorded(self.identity, self.pipeline.snapshot(), self.pipeline.channel().export_counts())

    def ask_for_tables(self, is_answered: Callable[[int], bool]) -> None:
        """Waits until the exporter has put them among its counts. `is_answered` gets the request's number."""
        self._job["table_requests"] += 1
        self._describe()
        channel, deadline = self.pipeline.channel(), time.monotonic() + _LONGEST_WAIT_SECONDS
        while channel.stage != _native.Stage.UNWANTED and time.monotonic() < deadline:
            if is_answered(self._job["table_requests"]):
                return
            time.sleep(10 * _POLL_SECONDS)

    def was_inherited(self) -> None:
        """It was forked from a process that records. If it ends at once, it leaves the waiting to that."""
        self._job["root_pid"] = processes.root_pid()
        self._describe()

    def stop(self, normally: bool = False, has_children: bool = False) -> None:
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        self.pipeline.stop()
        self._job["ended_normally"] = normally
        self._describe()
        root = self._job["root_pid"]
        may_leave_early = root != 0 and processes.is_running(root)
        while not self.pipeline.close(may_leave_early) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if self._thread is not None:
            self._thread.stop(deadline)
        elif has_children and not root:
            launch.wait_for_children(self.settings, deadline - time.monotonic())

    def announce(self, departure: _native.Departure) -> None:
        if not self.pipeline.announce(departure, _LONGEST_DEPARTURE_NS):
            log.say_once("departure", "the exporter did not answer within 2 s, so steps may be lost")

    def exports_on_a_thread(self) -> bool:
        """Such an exporter ends with the program, so only a stop gets its last steps out."""
        return self._thread is not None and self.pipeline.channel().stage != _native.Stage.UNWANTED

    def began_with_the_process(self) -> None:
        pass

    def was_started_by(self, caller: FrameType) -> None:
        pass

    def abandon(self) -> None:
        """In a forked child: let go of what is the parent's, touching none of its locks."""
        if self._thread is not None:
            self._thread.abandon()


class LiveSession(Session):
    """Records from the moment it is made, but drains nothing until the process shows that it runs a model."""

    is_live = True

    def __init__(
        self, options: Options, settings: Settings, run_id: str, without_probe: bool = False
    ) -> None:
        loaded = _native.Probe.absent() if without_probe else probe.load()
        if not loaded.may_observe():
            raise InheritedLock
        command = _exporter_command(options, settings)
        self._interpreter = _native.Interpreter(
            [os.path.dirname(each) + os.sep for each in (os.__file__, otelprof.__file__)]
        )
        self._engine = _native.Engine(
            loaded,
            options,
            settings,
            command,
            self._interpreter,
            os.fsencode(cgroup.find("cpu", "cpu.stat") or ""),
        )
        # After Ctrl-C, say, nobody else could stop an engine whose session was never made.
        with contextlib.ExitStack() as unless_made:
            unless_made.callback(self._engine.stop)
            super().__init__(self._engine, options, settings, run_id)
            self._hooks = contextlib.ExitStack()
            self._settings_on: set[str] = set()
            self._windows = windows.Windows(options, self._engine, self.take) if without_probe else None
            unless_made.callback(self.stop)
            self._install_hooks()
            if command is None:
                self._export_on_a_thread()
            unless_made.pop_all()

    def _install_hooks(self) -> None:
        target = Target(
            self._engine,
            self._interpreter,
            self._note_training,
            self._note_setting,
            self._note,
            self.parent_span,
            failures.record,
        )
        hooks.install(self._hooks, target)
        if self._windows:
            self._windows.install(self._hooks)
        else:
            with log.contained("recording the GPU"):
                cuda.install(self._hooks, self._engine)
            with log.contained("following torch.profiler"):
                profiling.install(self._hooks, target)

    def _note_set_up(self) -> None:
        # Asking torch for its threads starts their pool, so this waits until the job has run ops itself.
        threads, cores = set_up.threads_and_cores()
        settings = tuple(sorted(set_up.costly_settings() | self._settings_on))
        self.identity = dataclasses.replace(
            self.identity,
            device_name=cuda.device_name(),
            costly_settings=settings,
            has_expandable_segments=set_up.has_expandable_segments(),
            ops_in_tf32=set_up.ops_in_tf32(),
            cpu_has_bfloat16=set_up.cpu_has_bfloat16(),
            threads=threads,
            threads_a_rank=set_up.own_threads(),
            cores=cores,
            cores_of_rank=set_up.cores_of_rank(cores, self.identity.ranks_on_host()),
        )

    def _note_training(self) -> None:
        self._note_set_up()
        self.identify()

    def _note_setting(self, name: str, is_on: bool) -> None:
        if is_on != (name in self._settings_on):
            self._settings_on ^= {name}
            settings = {*self.identity.costly_settings} - {name} | self._settings_on
            self._note(costly_settings=tuple(sorted(settings)))

    def _note(self, **fields: Any) -> None:
        self.identity = dataclasses.replace(self.identity, **fields)
        self._describe()

    def stop(self, normally: bool = False, has_children: bool = False) -> None:
        try:
            self._hooks.close()
            with log.contained("reading the job's set-up"):
                self._note_set_up()
        finally:
            super().stop(normally, has_children)

    def began_with_the_process(self) -> None:
        """Start-up then includes the imports that came before otelprof's."""
        # After an exec, the process is older than its program. After a fork, it is younger.
        age_of_program = time.monotonic_ns() - autostart.LOADED_AT_NS
        self._engine.begin_with_process(min(identity.age_of_this_process(), age_of_program))

    def was_started_by(self, caller: FrameType) -> None:
        """A script that starts otelprof in its top level may pause there, as a notebook does."""
        script = caller.f_code
        if script.co_name == "<module>" and caller.f_globals.get("__name__") == "__main__":
            with log.contained("telling idle time"):
                self._interpreter.set_idle_lines(script.co_filename, notebook.lines_outside_loops(script))

    def abandon(self) -> None:
        self._hooks.close()
        super().abandon()
