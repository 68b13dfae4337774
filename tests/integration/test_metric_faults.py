"""A fault in one metric or finding rule costs only that one, in scrapes, pushes and `collector()`."""

import dataclasses

import pytest
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from support.jobs import eventually, scrape, targets, total
from support.made_up import made_up, slow_step
from support.models import Training

import otelprof
from otelprof.analysis import detectors as kinds
from otelprof.analysis.claims.candidate import Candidate
from otelprof.analysis.summary import findings
from otelprof.export import metrics
from otelprof.export.report import ExportCounts
from otelprof.tables.run import Run

pytestmark = pytest.mark.usefixtures("exporter_on_a_thread", "_probe_is_built")


def broken(_):
    raise KeyError("a bug")


def break_metrics(monkeypatch, **samples_by_name):
    replaced = [
        dataclasses.replace(metric, samples=samples_by_name.get(metric.name, metric.samples))
        for metric in metrics.METRICS
    ]
    monkeypatch.setattr(metrics, "METRICS", replaced)


def pushed_by_name(request):
    return {metric.name: metric for metric in request.resource_metrics[0].scope_metrics[0].metrics}


@pytest.fixture
def registry(monkeypatch):
    """An application's own, in a job that is not strict."""
    monkeypatch.delenv("OTELPROF_STRICT")
    registry = CollectorRegistry()
    registry.register(otelprof.collector())
    Gauge("requests", "The application's own.", registry=registry).set(3)
    return registry


def test_faults_cost_only_their_own_metrics(registry, http_receiver, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "otlp,prometheus")
    faulty = {
        "otelprof_stalled": broken,
        "otelprof_finished": lambda _: [((), None)],
        "otelprof_paused": lambda _: [((7,), 1)],
    }
    break_metrics(monkeypatch, **faulty)
    histogram, *others = metrics.HISTOGRAMS
    monkeypatch.setattr(metrics, "HISTOGRAMS", [dataclasses.replace(histogram, of_steps=broken), *others])
    monkeypatch.setattr(kinds, "OF_PROCESS", (broken, *kinds.OF_PROCESS))
    with otelprof.profile():
        Training().run(3)
        (address,) = eventually(lambda: targets(tmp_path / "out"))
        eventually(lambda: total(scrape(address), "otelprof_step_number") == 2)
        scraped = {sample.name for sample in scrape(address)}
        lines = generate_latest(registry).decode().splitlines()
    collected = {line.partition("{")[0] for line in lines}
    assert "requests 3.0" in lines
    for names in (scraped, collected, set(pushed_by_name(http_receiver.metrics[-1]))):
        assert {"otelprof_finding", "otelprof_step_number", "otelprof_info"} <= names
        assert not names & {*faulty, histogram.name, f"{histogram.name}_count"}
    said = capfd.readouterr().err
    for part in (*faulty, histogram.name, "rule test_metric_faults"):
        assert said.count(f"{part} is off") == 1


def test_totals_that_cannot_be_read_leave_the_applications_metrics(registry, monkeypatch):
    with otelprof.profile(), monkeypatch.context() as patch:
        patch.setattr(ExportCounts, "report", lambda *_, **__: broken(None))
        assert b"requests 3.0" in generate_latest(registry)
        patch.setenv("OTELPROF_STRICT", "1")
        with pytest.raises(KeyError):
            generate_latest(registry)


def test_a_delta_is_not_sent_again_after_a_fault(registry, http_receiver, monkeypatch):
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "otlp")
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "20")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "delta")
    values = iter([5, None])
    break_metrics(monkeypatch, otelprof_stalls_total=lambda _: [((), next(values, 7))])
    with otelprof.profile():
        eventually(lambda: len(http_receiver.metrics) >= 3)
    pushed = (pushed_by_name(request).get("otelprof_stalls_total") for request in http_receiver.metrics)
    assert sum(metric.sum.data_points[0].as_double for metric in pushed if metric) == 7


def test_a_faulty_rule_leaves_the_other_findings_and_raises_when_strict(monkeypatch):
    def fails_halfway(_):
        yield Candidate(kind="setting", title="Half made.", advice="", share=None)
        raise KeyError("a bug")

    run = Run([made_up({"forward": 100}, [slow_step(50, 5000, "data")])])
    expected = findings.of_run(run)
    assert expected
    monkeypatch.setattr(kinds, "OF_RUN", (fails_halfway, *kinds.OF_RUN))
    with pytest.raises(KeyError):
        findings.of_run(run)
    monkeypatch.delenv("OTELPROF_STRICT")
    assert findings.of_run(run) == expected
