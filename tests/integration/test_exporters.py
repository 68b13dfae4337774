import random
import re
import socket
import subprocess
import threading

import pytest
from opentelemetry.sdk.trace.export import ConsoleSpanExporter
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry, generate_latest
from support.jobs import eventually, fetch, free_port, installed, program, scrape, targets, total
from support.models import Training
from support.receivers import HttpReceiver, Reply
from support.spans import attributes_of, processes_in, steps_in

import otelprof
from otelprof.daemon import files
from otelprof.daemon.findings import FindingSender
from otelprof.export.otlp import destination, sender


def test_otlp_honours_the_standard_variables(job, receiver):
    job.python(
        "train(range(4))",
        OTELPROF_KEEP="all",
        OTEL_SERVICE_NAME="llama",
        OTEL_RESOURCE_ATTRIBUTES="team=research,host.name=given",
        OTEL_EXPORTER_OTLP_HEADERS="x-token=s3cret,malformed s3cret",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        TRACEPARENT=f"00-{'ab' * 16}-{'cd' * 8}-01",
        **receiver.variables,
    )
    assert [step.number for step in receiver.steps] == [0, 1, 2, 3]
    step = receiver.steps[0]
    assert [step.resource[key] for key in ("service.name", "team", "host.name")] == [
        "llama",
        "research",
        "given",
    ]
    assert [(link.trace_id.hex(), link.span_id.hex()) for link in step.proto.links] == [("ab" * 16, "cd" * 8)]
    assert not step.proto.parent_span_id
    assert receiver.headers["x-token"] == "s3cret"
    assert "s3cret" not in job.stderr
    assert job.processes[0]["exported_spans"] == receiver.span_count
    assert not list(job.out.rglob("*.jsonl"))


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_collectors_own_receiver_takes_every_span(job, protocol):
    ports = {"grpc": free_port(), "http/protobuf": free_port()}
    tmux = [program("tmux"), "-S", job.folder / "tmux"]
    collector = [program("otel-tui"), "--host", "127.0.0.1", "--disable-internal-metrics"]
    collector += ["--grpc", str(ports["grpc"]), "--http", str(ports["http/protobuf"])]
    subprocess.run([*tmux, "new-session", "-d", "-x", "300", "-y", "700", *collector], check=True)

    def screen():
        return subprocess.run([*tmux, "capture-pane", "-p"], capture_output=True, text=True).stdout

    try:
        eventually(lambda: socket.socket().connect_ex(("127.0.0.1", ports[protocol])) == 0)
        job.python(
            "import otelprof\nwith otelprof.step('résumé'): train(range(3))",
            OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{ports[protocol]}",
            OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
            OTELPROF_LEVEL="ops",
        )
        (process,) = job.processes
        assert process["dropped"] == []
        assert process["exported_spans"] > 50
        eventually(lambda: "résumé" in screen())
        subprocess.run([*tmux, "send-keys", "Down", "Enter"], check=True)
        timeline_row = re.compile(r"^││[ ▼]*[└▼]", re.MULTILINE)
        eventually(lambda: len(timeline_row.findall(screen())) == process["exported_spans"], 10)
    finally:
        print(screen())
        subprocess.run([*tmux, "kill-server"])


@pytest.fixture
def no_findings(monkeypatch):
    """A busy machine can cause a finding, and its span would be counted too."""
    monkeypatch.setattr(FindingSender, "send", lambda *_, **__: None)


def test_an_unreachable_collector_costs_counted_drops_and_one_warning(
    record, monkeypatch, capfd, no_findings
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://user:s3cret@127.0.0.1:{free_port()}")
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "otlp")
    training = Training()
    random.seed(0)
    before = random.getstate()
    with record(max_spans=5, slow_factor=1e6) as run:
        training.run(10)
    assert run.dropped == {("spans", "unreachable"): 50, ("metric_pushes", "unreachable"): 1}
    banner, warning = capfd.readouterr().err.splitlines()
    assert "cannot export to http://127.0.0.1" in warning
    assert "s3cret" not in banner + warning
    assert random.getstate() == before


def test_any_sdk_exporter_gets_readable_spans():
    exporter, training = InMemorySpanExporter(), Training()
    with otelprof.profile(span_exporter=exporter, level="ops"), otelprof.step("one", {"sizes": [1, 2]}):
        training.step()
    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
    (root,) = (span for span in spans.values() if span.parent is None)
    assert (root.name, root.attributes["sizes"], root.instrumentation_scope.name) == (
        "one",
        (1, 2),
        "otelprof",
    )
    assert all(span.parent.span_id in spans for span in spans.values() if span.parent)
    assert root.resource.attributes["pytorch.rank"] == 0
    assert '"name": "one"' in root.to_json()


def test_an_exporter_that_raises_costs_counted_drops(record, no_findings):
    class Broken(InMemorySpanExporter):
        def export(self, spans):
            raise OSError

    with record(span_exporter=Broken(), max_spans=1) as run:
        Training().run(3)
    assert run.dropped == {("spans", "refused"): 3}


def test_an_exporter_can_be_named(job):
    job.python("train(range(1))", OTEL_TRACES_EXPORTER="console", OTELPROF_MAX_SPANS=1)
    assert '"name": "train"' in job.stdout


@pytest.mark.parametrize(
    ("variables", "least", "most"),
    [
        ({"OTEL_TRACES_EXPORTER": "none"}, 0, 0),
        ({"OTEL_TRACES_SAMPLER": "always_off"}, 0, 0),
        ({"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.5"}, 50, 150),
    ],
)
def test_sampling_leaves_metrics_whole(record, monkeypatch, variables, least, most):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with record(max_spans=1) as run:
        Training().run(200)
    assert least <= len(run.steps) <= most
    assert (run.summary["steps"]["train"]["steps"], run.dropped) == (200, {})


def test_the_endpoint_has_exemplars_of_exported_traces_and_passes_promtool(tmp_path):
    training = Training()
    with otelprof.profile(level="ops", slow_factor=1e6):
        training.run(10)
        otelprof.count("tokens", 7)
        (address,) = targets(tmp_path / "out")
        eventually(lambda: total(scrape(address), "otelprof_step_duration_seconds_count") == 9)
        exemplars = eventually(lambda: [sample for sample in scrape(address) if sample.exemplar])
        samples, text = scrape(address), fetch(f"http://{address}/metrics")
    exported = {step.proto.trace_id.hex(): step for step in steps_in(tmp_path)}
    for sample in exemplars:
        assert exported[sample.exemplar.labels["trace_id"]].duration / 1e9 == sample.exemplar.value
        assert float(sample.labels["le"]) / 1.2 <= sample.exemplar.value <= float(sample.labels["le"])
    assert all(sample.labels["rank"] == "0" for sample in samples)
    assert total(samples, "otelprof_sampled_op_calls_total", op="aten::addmm") == 20
    assert total(samples, "otelprof_sampled_steps_total", level="ops") == 10
    assert total(samples, "otelprof_work_total", unit="tokens") == 7
    assert total(samples, "process_resident_memory_bytes") > 0
    subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)


def test_a_busy_port_gives_way_to_a_free_one(tmp_path, monkeypatch, capfd):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        monkeypatch.setenv("OTEL_EXPORTER_PROMETHEUS_PORT", str(port))
        with otelprof.profile():
            assert total(scrape(targets(tmp_path / "out")[0]), "otelprof_info") == 1
    assert f"port {port} is busy" in capfd.readouterr().err


def test_the_collector_joins_an_applications_registry():
    registry = CollectorRegistry(auto_describe=True)
    registry.register(otelprof.collector())
    with otelprof.profile():
        otelprof.count('a "unit"\n', 2)
        assert registry.get_sample_value("otelprof_work_total", {"rank": "0", "unit": 'a "unit"\n'}) == 2
        assert b"process_" not in generate_latest(registry)
    assert generate_latest(registry) == b""


def test_pushed_metrics_equal_scraped_ones(job, receiver):
    script = job.script("train(range(6)); list(until('end'))")
    variables = {
        "OTEL_METRICS_EXPORTER": "otlp,prometheus",
        "OTELPROF_LEVEL": "ops",
        "OTELPROF_SLOW_FACTOR": 1e6,
    }
    process = job.start("python", script, **variables, **receiver.variables)
    (address,) = eventually(lambda: targets(job.out))
    eventually(lambda: total(scrape(address), "otelprof_step_number") == 5 and receiver.traces)
    scraped = scrape(address)
    job.touch("end")
    job.finish(process)
    pushed = {
        metric.name: metric for metric in receiver.metrics[-1].resource_metrics[0].scope_metrics[0].metrics
    }
    (histogram,) = pushed.pop("otelprof_step_duration_seconds").histogram.data_points
    assert set(pushed) == {sample.name for sample in scraped if "step_duration" not in sample.name}
    assert (histogram.count, histogram.sum) == (5, total(scraped, "otelprof_step_duration_seconds_sum"))
    assert {each.trace_id for each in histogram.exemplars} <= {step.proto.trace_id for step in receiver.steps}
    assert histogram.exemplars
    for name in ("otelprof_phase_seconds_total", "otelprof_sampled_op_calls_total"):
        for point in pushed[name].sum.data_points:
            assert point.as_double == total(scraped, name, **attributes_of(point.attributes))


@pytest.mark.slow
def test_old_trace_files_make_room_for_new_ones(tmp_path, monkeypatch, exporter_on_a_thread):
    monkeypatch.setattr(files, "_FILE_BYTES", 100)
    for number in range(11):
        with otelprof.profile(), otelprof.step(f"step {number}"):
            pass
    assert [step.name for step in steps_in(tmp_path)] == [f"step {number}" for number in range(3, 11)]
    assert [each["dropped"] for each in processes_in(tmp_path / "out")].count(
        [["trace_files", "rotated", 1]]
    ) == 3


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, capfd, no_findings):
    (tmp_path / "file").touch()
    registry, training = CollectorRegistry(), Training()
    registry.register(otelprof.collector())
    with otelprof.profile(dir=tmp_path / "file/out", max_spans=1, slow_factor=1e6):
        training.run(3)
        lost = {"rank": "0", "what": "spans", "reason": "unwritable"}
        eventually(lambda: registry.get_sample_value("otelprof_dropped_total", lost) == 3)
    warning, _ = sorted(capfd.readouterr().err.splitlines())
    assert "Set OTELPROF_DIR" in warning


@pytest.mark.long
def test_a_collector_that_is_away_starves_no_other_exporter_and_then_catches_up(job):
    variables = {"OTEL_TRACES_EXPORTER": "otlp,console", "OTELPROF_MAX_SPANS": 1, "PYTHONUNBUFFERED": 1}
    port = free_port()
    script = job.script("train(range(1)); list(until('more')); train(range(1)); list(until('end'))")
    process = job.start("python", script, **HttpReceiver(port).variables, **variables)
    for then in ("more", "both are printed"):
        assert any('"name": "train"' in line for line in iter(process.stdout.readline, ""))
        job.touch(then)
    with HttpReceiver(port) as receiver:
        eventually(lambda: len(receiver.steps) == 2)
        job.touch("end")
        assert '"name": "train"' not in job.finish(process).stdout
    assert (job.processes[0]["exported_spans"], job.processes[0]["dropped"]) == (2, [])


@pytest.fixture
def printed(monkeypatch, exporter_on_a_thread, no_findings):
    """What a second exporter has been given."""
    spans = []
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp,console")
    monkeypatch.setattr(ConsoleSpanExporter, "export", lambda _, more: spans.extend(more))
    monkeypatch.setattr(destination, "_BACKLOG_BYTES", 1)
    monkeypatch.setattr(sender, "_LINGER_SECONDS", 0)
    return spans


def mark_steps(count):
    for _ in range(count):
        with otelprof.step():
            pass


def test_the_backlog_of_a_collector_that_is_away_is_bounded(record, monkeypatch, printed):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with record(max_spans=1) as run:
        for count in range(1, 6):
            mark_steps(1)
            eventually(lambda count=count: len(printed) == count)
    assert run.dropped == {("spans", "queue_full"): 3, ("spans", "unreachable"): 2}


def test_a_blip_at_one_of_two_exporters_loses_nothing(record, http_receiver, printed, monkeypatch):
    monkeypatch.setattr(destination, "_BACKLOG_BYTES", 2**20)
    http_receiver.replies.append(Reply(503))
    with record(max_spans=1) as run:
        mark_steps(5)
        eventually(lambda: len(http_receiver.steps) == 5)
    assert (len(printed), run.dropped) == (5, {})


@pytest.mark.parametrize(
    ("reply", "reason"), [(Reply(hang=True), "shutdown"), (Reply(429, retry_after=30), "throttled")]
)
@pytest.mark.slow
def test_at_a_stop_one_exporter_is_not_held_up_by_another(reply, reason, record, http_receiver, printed):
    http_receiver.usual = reply
    with record(max_spans=1) as run:
        mark_steps(3)
        eventually(lambda: http_receiver.attempts)
    assert (len(printed), run.dropped, http_receiver.attempts) == (3, {("spans", reason): 3}, 1)


@pytest.mark.slow
def test_a_send_that_fails_after_the_stop_says_nothing(record, monkeypatch, capfd, exporter_on_a_thread):
    before = set(threading.enumerate())
    with HttpReceiver() as receiver:
        receiver.usual = Reply(hang=True)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        with record(max_spans=1):
            mark_steps(1)
        assert "1 spans are lost" in capfd.readouterr().err
    eventually(lambda: set(threading.enumerate()) <= before)
    assert capfd.readouterr().err == ""


def test_it_exports_beside_the_oldest_sdk_and_protobuf(job, receiver):
    body = """
        import google.protobuf, otelprof
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.version import __version__

        print(__version__, google.protobuf.__version__[0])
        with TracerProvider().get_tracer("app").start_as_current_span("request"), otelprof.step():
            train(range(2))
        """
    python = installed("oldest-sdk") / "bin/python"
    job.run(python, job.script(body), OTEL_METRICS_EXPORTER="otlp", **receiver.variables)
    (step,) = receiver.steps
    assert (job.stdout, step.resource["telemetry.sdk.version"]) == ("1.27.0 4\n", "1.27.0")
    assert step.proto.parent_span_id
    assert receiver.metrics
