"""Opens and closes everything through which a process's traces and metrics leave it."""

import functools
import time
from collections.abc import Callable
from pathlib import Path

from otelprof.core import log, urls
from otelprof.core.identity import Identity
from otelprof.core.job import Chunk, Job
from otelprof.core.settings import PROMETHEUS_HOST, Settings
from otelprof.daemon.files import FileSink, RunFolder, SummaryWriter
from otelprof.daemon.table_keeper import TableKeeper
from otelprof.daemon.upload import Uploader
from otelprof.export.otlp import transport
from otelprof.export.otlp.envelope import Envelope
from otelprof.export.otlp.logs import LogSender
from otelprof.export.otlp.push import Pusher
from otelprof.export.otlp.sender import Sender
from otelprof.export.prometheus.collector import MetricsCollector
from otelprof.export.prometheus.scrape import ScrapeServer
from otelprof.export.report import ExportCounts, Report

# The last push counts the last spans, so it comes after them and needs time of its own.
_LAST_PUSH_SHARE = 0.25
_SUMMARY_SECONDS = 0.7
# The part of the time for closing that the last analysis may take. The rest is for sending what it finds.
_ANALYSIS_SHARE = 0.5


class Outputs:
    def __init__(
        self,
        job: Job,
        settings: Settings,
        counts: ExportCounts,
        identity: Identity,
        report: Callable[[], Report],
        tables: TableKeeper,
        retry_seconds: float | None = None,
    ) -> None:
        self._settings = settings
        for ignored in settings.ignored:
            log.say_once(ignored.problem, str(ignored))
        self._report = report
        self._folder = RunFolder(Path(job["dir"]), identity, counts, keeps_earlier=retry_seconds is None)
        self._envelope = Envelope(identity)
        self._is_sampled = True
        self._server: ScrapeServer | None = None
        self._pusher: Pusher | None = None
        sinks = self._open_sinks(counts)
        metrics = []
        if settings.prometheus:
            metrics.append(self._serve(*settings.prometheus, identity))
        if endpoint := settings.otlp_metrics:
            try:
                self._pusher = Pusher(endpoint, settings.push_seconds, report, self._envelope, counts)
                metrics.append(f"to {endpoint.shown}")
            except Exception as error:
                metrics.append(f"not pushed ({error})")
        rank = f"rank {identity.rank}: " if identity.world_size > 1 and retry_seconds is None else ""
        traces = f"to {' and '.join(sinks)}" if sinks else "off"
        # Each live process says where its own outputs are. A command says so once for all its files.
        say = log.say if retry_seconds is None else functools.partial(log.say_once, "outputs")
        copied = f"; files to {urls.shown(job['upload'])}" if job["upload"] else ""
        say(f"{rank}traces {traces}; metrics {' and '.join(metrics) or 'off'}{copied}")
        self.sender = Sender(sinks, self._envelope, counts, retry_seconds)
        address = self._server.address if self._server else None
        self._summary = SummaryWriter(self._folder, tables, report, self._envelope, address)
        self.logs = LogSender(settings.otlp_logs, self._envelope, counts)
        self._uploader = Uploader(job["upload"], self._folder, counts) if job["upload"] else None

    def _open_sinks(self, counts: ExportCounts) -> dict[str, transport.Sink]:
        settings = self._settings
        openers: dict[str, Callable[[], transport.Sink]] = {}
        if (own := settings.span_exporter) is not None:
            openers[type(own).__name__] = lambda: transport.load_sdk().SdkSink(own, owned=False)
        if endpoint := settings.otlp_traces:
            openers[endpoint.shown] = functools.partial(transport.connect, endpoint)
        for name in settings.named_exporters:
            openers[name] = functools.partial(transport.connect_named, name)
        sinks: dict[str, transport.Sink] = {}
        errors: dict[str, Exception] = {}
        for name, open_sink in openers.items():
            # A sink reads files and variables of the user's, and may raise anything.
            try:
                sinks[name] = open_sink()
            except Exception as error:
                errors[name] = error
        instead = f"only to {' and '.join(sinks)}" if sinks else "to local files"
        for name, cause in errors.items():
            log.say_once(f"opening {name}", f"{name} cannot be set up ({cause}), so traces go {instead}")
        if settings.to_files or (errors and not sinks):
            sinks[str(self._folder.path)] = FileSink(self._folder, counts)
        return sinks

    def _serve(self, host: str, base_port: int, identity: Identity) -> str:
        port = base_port + (identity.local_rank or 0) if base_port else 0
        try:
            self._server = ScrapeServer(host, port, MetricsCollector(self._report, has_own_registry=True))
        # The socket raises `TypeError` for a name that it cannot encode.
        except (OSError, TypeError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            if host == PROMETHEUS_HOST:
                return f"not served on {host} ({cause})"
            log.say_once(
                "prometheus host",
                f"OTEL_EXPORTER_PROMETHEUS_HOST={host!r} is not an address of this host ({cause}), "
                f"so metrics are served on {PROMETHEUS_HOST}",
            )
            return self._serve(PROMETHEUS_HOST, base_port, identity)
        moved = f" (port {port} is busy)" if port not in (0, self._server.port) else ""
        return f"at http://{self._server.address}/metrics{moved}"

    def identify(self, identity: Identity) -> None:
        """The process has learnt its rank, or the application's service name."""
        self._envelope.identify(identity)

    def samples(self, trace_id: str, has_parent: bool) -> bool:
        """The application has decided already for a step under its span.

        The SDK's ratio sampler also reads the low 64 bits of the id.
        """
        return has_parent or int(trace_id, 16) % 2**64 < self._settings.sampled_share * 2**64

    def add(self, chunk: Chunk, spans: bytes) -> None:
        if chunk["first"]:
            self._is_sampled = self.samples(chunk["trace_id"], chunk["has_parent"])
        if self._is_sampled:
            self.sender.add(chunk, spans)

    def add_rows(self, rows: bytes) -> None:
        self._summary.add_rows(rows)

    def send_what_is_due(self) -> None:
        self.sender.send_what_is_due()

    def write_urgent_summary(self) -> None:
        self._summary.write_soon()
        if self._uploader:
            self._uploader.hurry()

    def begin_close(self, deadline: float, finished: bool) -> None:
        """After this, the findings cover the last step, unless their analysis is too slow."""
        # The job may be started again at once, and want the same port.
        if self._server:
            self._server.close()
        self._summary.flush(finished, max(_ANALYSIS_SHARE * (deadline - time.monotonic()), _SUMMARY_SECONDS))
        if self._uploader:
            self._uploader.hurry()

    def close(self, deadline: float, finished: bool, persist: bool) -> None:
        """With `persist`, whatever fails is tried again until the deadline."""
        kept_back = _LAST_PUSH_SHARE * (deadline - time.monotonic()) if self._pusher else 0
        self.logs.begin_close(deadline - kept_back, persist)
        self.sender.close(deadline - kept_back, persist)
        self.logs.close()
        if self._pusher:
            self._pusher.close(deadline, persist)
        if self._uploader:
            self._summary.flush(finished, min(deadline - time.monotonic(), _SUMMARY_SECONDS))
            self._uploader.close(deadline)
        self._summary.close(max(deadline, time.monotonic()) + _SUMMARY_SECONDS)

    def abandon(self) -> None:
        if self._server:
            self._server.abandon()
