"""The Python thread that answers the engine. It never touches the network, so it always can."""

import contextlib
import threading
import time
from collections.abc import Callable

from otelprof import _native, control, identity, log, stacks
from otelprof.cost import Meter
from otelprof.export.outputs import Outputs
from otelprof.export.standard import Settings
from otelprof.options import Options
from otelprof.report import Incident, Ledger, Report

# Each tick takes the GIL from the job. Other ranks wait a few of them for the run's id.
_TICK_SECONDS = 1
_SUMMARY_SECONDS = 5
_GROUP_WAIT_SECONDS = 30
_RUN_ID_WAIT_SECONDS = 3
_LOG_BURST = 10
_LOG_PERIOD_SECONDS = 30


class Watcher:
    def __init__(
        self, pipeline: _native.Pipeline, options: Options, settings: Settings, ledger: Ledger
    ) -> None:
        self.on_tick: Callable[[], None] = lambda: None
        self.on_capture: Callable[[int], None] | None = None
        self._pipeline = pipeline
        self._options = options
        self._settings = settings
        self._ledger = ledger
        self._thread = threading.Thread(target=self._run, name="otelprof-watch", daemon=True)
        self._stopping = threading.Event()
        self._exporting = threading.Event()
        self._identity: identity.Identity | None = None
        self._outputs: Outputs | None = None
        self._listener: control.Listener | None = None
        self._run_id_offered = False
        self._log_paid_until = 0.0

    def start(self) -> None:
        self._thread.start()

    def wait_until_exporting(self) -> None:
        if not identity.may_yet_join_a_group():
            self._exporting.wait(_RUN_ID_WAIT_SECONDS + 1)

    def report(self) -> Report | None:
        known = self._identity
        return self._ledger.report(known, self._pipeline.snapshot()) if known else None

    def stop(self, deadline: float) -> None:
        """The engine has stopped."""
        self._stopping.set()
        if self._thread.ident is not None:
            self._thread.join(deadline - time.monotonic())
        if self._listener:
            self._listener.close()
        if self._outputs:
            self._outputs.close(deadline)

    def abandon(self) -> None:
        if self._listener:
            self._listener.close()
        if self._outputs:
            self._outputs.abandon()

    def _run(self) -> None:
        with log.contained("exporting"):
            try:
                self._identity = identity.Identity.of_this_process(self._agree_on_run_id())
                self._outputs = Outputs(
                    self._pipeline,
                    self._options.dir,
                    self._settings,
                    self._ledger,
                    self._identity,
                    self.report,
                )
                if self.on_capture:
                    self._listen()
            finally:
                self._exporting.set()
            self._serve(self._outputs)

    def _listen(self) -> None:
        try:
            self._listener = control.Listener()
        except OSError as error:
            log.say(f"`otelprof capture` cannot reach this process: {error}")

    def _agree_on_run_id(self) -> str:
        """Ports and files are named for the rank and the run, so wait a little to learn both."""
        deadline = time.monotonic() + _GROUP_WAIT_SECONDS
        while identity.may_yet_join_a_group() and time.monotonic() < deadline:
            if self._pipeline.snapshot()["steps"] or self._stopping.wait(0.02):
                break
        if given := identity.given_run_id(self._options.run_id):
            return given
        deadline = time.monotonic() + _RUN_ID_WAIT_SECONDS
        with _group_may_go():
            while identity.follows_rank_zero() and time.monotonic() < deadline:
                if offered := identity.offered_run_id():
                    return offered
                if self._stopping.wait(0.02):
                    break
        return identity.launch_id()

    def _serve(self, outputs: Outputs) -> None:
        next_tick = next_summary = 0.0
        meter = Meter(self._pipeline.charge)
        while not self._pipeline.notices_exhausted():
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + _TICK_SECONDS
                self._tick(outputs)
            if now >= next_summary:
                next_summary = now + _SUMMARY_SECONDS
                outputs.write_summary()
                meter.settle()
            notice = self._pipeline.next_notice(max(next_tick - time.monotonic(), 0))
            if isinstance(notice, _native.StackRequest):
                assert isinstance(self._pipeline, _native.Engine)
                self._pipeline.answer(notice, *stacks.sample(notice.thread, all_threads=notice.stalled))
            elif isinstance(notice, str):
                log.say(notice)
            elif isinstance(notice, RuntimeError):
                with log.contained("recording"):
                    raise notice
            elif notice is not None:
                self._log(notice)
                if notice["kind"] == "stalled":
                    # The job may be killed next.
                    next_summary = 0

    def _tick(self, outputs: Outputs) -> None:
        self.on_tick()
        if self._listener and self.on_capture:
            for steps in self._listener.captures():
                self.on_capture(steps)
        if self._identity and not self._run_id_offered:
            with _group_may_go():
                self._run_id_offered = identity.offer_run_id(self._identity.run_id)
                if self._run_id_offered:
                    self._identity = self._identity.with_current_rank()
                    outputs.identify(self._identity)

    def _log(self, incident: Incident) -> None:
        now = time.monotonic()
        paid_until = max(self._log_paid_until, now) + _LOG_PERIOD_SECONDS
        if paid_until > now + _LOG_BURST * _LOG_PERIOD_SECONDS:
            self._ledger.add_dropped("log_lines", "rate_limited")
            return
        self._log_paid_until = paid_until
        outcome = {"slow": f"was slow ({incident['cause']})", "error": "failed", "stalled": "is stalled"}
        rank = f"rank {self._identity.rank}: " if self._identity and self._identity.world_size > 1 else ""
        trace_id = incident["trace_id"]
        exported = trace_id and self._settings.samples(
            int(trace_id, 16), incident["step_name"], incident["has_parent"]
        )
        log.say(
            f"{rank}{incident['step_name']} step {incident['number']} {outcome[incident['kind']]}: "
            f"{incident['explanation']}{f'. Trace {trace_id}' if exported else ''}"
        )


def _group_may_go() -> contextlib.suppress:
    """The job may destroy its process group while this thread is asking about it."""
    return contextlib.suppress(RuntimeError, ValueError)
