"""The diagnosis in the backends, and the traces that explain it."""

import signal
from types import SimpleNamespace

import pytest
from msgspec import structs
from support.jobs import eventually, scrape, targets
from support.spans import attributes_of

from otelprof.analysis.claims.candidate import Candidate
from otelprof.core.settings import Limits, Settings
from otelprof.daemon.findings import FindingSender

SLOWS_AND_DIES = """
import signal

def upload_metrics(step):
    time.sleep(0.01 if step < 40 else 0.05)

def batches():
    for step in range(70):
        upload_metrics(step)
        yield
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)

train(batches())
"""


def test_a_slowdown_and_a_kill_become_spans_logs_and_series(job, receiver):
    job.python(SLOWS_AND_DIES, -signal.SIGKILL, **receiver.variables, OTEL_METRICS_EXPORTER="otlp,prometheus")
    spans = {each["otelprof.finding.kind"]: each for each in receiver.findings}
    stored = {each["kind"]: each for each in job.summary["findings"]}
    steps = {(each.proto.trace_id, each.proto.span_id): each for each in receiver.steps}
    for kind in ("regression", "died"):
        span = spans[kind]
        assert (span.kind, span["otelprof.finding.state"]) == ("finding", "final")
        assert [span[f"otelprof.finding.{key}"] for key in ("title", "advice", "subject")] == [
            stored[kind][key] for key in ("title", "advice", "subject")
        ]
        record = next(each for each in receiver.logs if each.span_id == span.proto.span_id)
        assert (record.event_name, record.body.string_value) == ("otelprof.finding", stored[kind]["title"])
        assert span.attributes.items() <= attributes_of(record.attributes).items()
    assert spans["regression"]["code.function.name"] == "upload_metrics"
    assert spans["regression"]["otelprof.finding.share"] == pytest.approx(stored["regression"]["share"])
    slowed, died = (
        steps[link.trace_id, link.span_id]
        for kind in ("regression", "died")
        for link in spans[kind].proto.links
    )
    assert slowed.number >= 40
    assert (died.number, died["error.type"], died.proto.status.code) == (70, "died", 2)
    assert "SIGKILL" in died.proto.status.message
    assert stored["died"]["trace_id"] == died.proto.trace_id.hex()

    last = {each.name: each for each in receiver.metrics[-1].resource_metrics[0].scope_metrics[0].metrics}
    shares = [attributes_of(point.attributes) for point in last["otelprof_finding_share"].gauge.data_points]
    assert stored["regression"]["site"] in [each["site"] for each in shares if each["kind"] == "regression"]
    assert attributes_of(last["otelprof_ended"].gauge.data_points[0].attributes)["how"] == "died"
    assert '"how": "died"' in next(job.out.glob("targets/*.json")).read_text()


def test_a_backend_that_takes_no_logs_costs_one_line_and_one_request(job, receiver):
    receiver.takes_logs = False
    script = """
    def batches():
        for step, _ in enumerate(until("go")):
            time.sleep(1 if step == 5 else 0)
            yield
        raise ValueError("bad sample")
    train(batches())
    """
    process = job.start("python", job.script(script), **receiver.variables, OTELPROF_STALL_AFTER="300ms")
    eventually(lambda: receiver.log_attempts)
    samples = scrape(*targets(job.out))
    assert next(each for each in samples if each.name == "otelprof_info").labels["host"]
    job.touch("go")
    job.finish(process, status=1)
    assert (receiver.log_attempts, sum("takes no logs" in line for line in job.said)) == (1, 1)
    assert "failed" in {each["otelprof.finding.kind"] for each in receiver.findings}
    assert job.summary["dropped"]["log_records (unsupported)"] >= 2


def test_a_finding_is_sent_when_it_appears_changes_much_and_at_the_end():
    spans = []
    outputs = SimpleNamespace(
        samples=lambda *_, **__: True,
        sender=SimpleNamespace(add_own=lambda own, scope: spans.extend(own)),
        logs=SimpleNamespace(add=lambda records: None),
    )
    sender = FindingSender(outputs, Limits(None, None, None), lambda: None)
    found = Candidate(kind="hot_code", title="\udcff", advice="")
    for at, share in enumerate([0.2, 0.22, 0.27, 0.31, 0.33, 0.33]):
        sender.send([structs.replace(found, share=share)], is_last=at == 5)
    sent = [attributes_of(each.attributes) for each in spans]
    assert [(each["otelprof.finding.state"], each["otelprof.finding.share"]) for each in sent] == [
        ("new", 0.2),
        ("changed", 0.31),
        ("final", 0.33),
    ]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        ({"ENDPOINT": "http://a:1"}, ("http://a:1/v1/logs", "http/protobuf")),
        ({"TRACES_ENDPOINT": "http://a:1/v1/traces"}, None),
        ({"ENDPOINT": "http://a:1", "TRACES_PROTOCOL": "grpc"}, ("http://a:1", "grpc")),
        ({"ENDPOINT": "http://a:1", "LOGS_PROTOCOL": "http/json"}, ("http://a:1/v1/logs", "http/protobuf")),
        ({"ENDPOINT": "http://a:1", "OTEL_LOGS_EXPORTER": "none"}, None),
        ({"ENDPOINT": "http://a:1", "OTEL_LOGS_EXPORTER": "console"}, None),
    ],
)
def test_where_logs_go(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name if name.startswith("OTEL") else f"OTEL_EXPORTER_OTLP_{name}", value)
    logs = Settings.from_environment().otlp_logs
    assert (logs and (logs.url, logs.protocol)) == expected


@pytest.mark.parametrize("level", ["steps", "deep"])
def test_python_fills_the_gaps_of_a_usual_step(job, level):
    script = """
    def tokenize(): time.sleep(0.3)
    def log_metrics(): time.sleep(0.2)
    train((tokenize(), log_metrics()) for _ in range(3))
    """
    job.python(script, OTELPROF_LEVEL=level)
    step = job.steps[2]
    assert step["otelprof.step.keep_reason"] == "early"
    sampled = sorted((each for each in step.walk() if each.kind == "python"), key=lambda each: each.start)
    times = {each["code.function.name"]: each.duration for each in sampled}
    assert list(times)[:2] == ["tokenize", "log_metrics"]
    assert times["tokenize"] + times["log_metrics"] > 0.8 * 0.5e9


def test_many_requests_stay_within_the_limit_and_a_slow_one_keeps_its_detail(job):
    script = """
    from opentelemetry.sdk.trace import TracerProvider

    class Deep(torch.nn.Linear):
        def forward(self, x, seconds):
            time.sleep(seconds)
            for _ in range(400):
                x = super().forward(x)
            return x

    model, tracer = Deep(4, 4).eval(), TracerProvider().get_tracer("server")
    for request in range(80):
        with tracer.start_as_current_span("request"), torch.no_grad():
            model(torch.ones(3, 4), 1.5 if request == 75 else 0.02)
    """
    job.python(script, OTELPROF_BUDGET="100%")
    steps = [each for each in job.steps if each.name == "infer"]
    spans = [len(list(each.walk())) for each in steps]
    seconds = (steps[-1].end - steps[0].start) / 1e9
    assert len(steps) == 80
    assert sum(spans) <= 12_000 + 200 * seconds + 6 * 80
    assert steps[75]["otelprof.step.keep_reason"] == "slow"
    assert spans[75] > 6
    assert {(each["otelprof.step.input_shape"], each["otelprof.step.input_elements"]) for each in steps} == {
        ("[3, 4]", 12)
    }
    assert job.summary["dropped"]["trace_details (rate_limited)"] > 50
