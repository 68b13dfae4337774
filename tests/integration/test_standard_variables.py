"""No value of a variable that may be meant for the application's SDK stops otelprof or loses its traces."""

from operator import attrgetter

import pytest
from click.testing import CliRunner
from support.jobs import ROOT, targets
from support.models import Training

from otelprof.cli import doctor, main
from otelprof.core.settings import Settings
from otelprof.export.otlp import transport

URL = "http://127.0.0.1:1"


@pytest.fixture
def settings_with(monkeypatch):
    """A name that does not begin with `OTEL_` or `TRACEPARENT` is one of `OTEL_EXPORTER_OTLP_*`."""

    def read(**variables):
        for name, value in variables.items():
            is_whole = name.startswith(("OTEL_", "TRACEPARENT"))
            monkeypatch.setenv(name if is_whole else f"OTEL_EXPORTER_OTLP_{name}", value)
        return Settings.from_environment()

    return read


@pytest.mark.parametrize(
    ("variable", "value", "field", "expected", "instead"),
    [
        ("OTEL_TRACES_EXPORTER", "logging", "to_files", True, "traces go to local files"),
        ("OTEL_TRACES_EXPORTER", "otlp,pigeon", "to_files", False, "traces use only otlp"),
        ("OTEL_METRICS_EXPORTER", "console", "prometheus", ("127.0.0.1", 0), "served for Prometheus"),
        ("OTEL_LOGS_EXPORTER", "console", "otlp_logs", None, "not sent as log records"),
        ("PROTOCOL", "http/json", "otlp_traces.protocol", "http/protobuf", "http/protobuf is used"),
        ("COMPRESSION", "zstd", "otlp_traces.compression", "none", "not compressed"),
        ("TIMEOUT", "nan", "otlp_traces.timeout", 10, "10 s"),
        ("TIMEOUT", "-1", "otlp_metrics.timeout", 10, "10 s"),
        ("METRICS_TEMPORALITY_PREFERENCE", "both", "otlp_metrics.sends_deltas", False, "cumulative"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "0", "push_seconds", 60, "60 s"),
        ("OTEL_EXPORTER_PROMETHEUS_PORT", "70000", "prometheus", ("127.0.0.1", 9464), "9464"),
        ("OTEL_ATTRIBUTE_COUNT_LIMIT", "many", "limits.attributes", 128, "128"),
        ("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "-1", "limits.value_characters", None, "no limit"),
        ("OTEL_TRACES_SAMPLER", "xray", "sampled_share", 1, "every trace"),
        ("OTEL_SDK_DISABLED", "1", "disabled", False, "stays on"),
        ("OTEL_CONFIG_FILE", "otel.yaml", "otlp_traces.shown", URL, "other variables"),
        ("TRACEPARENT", "00-abc", "launcher", None, "no trace"),
    ],
)
def test_an_unusable_value_gives_one_warning_and_the_default(
    settings_with, variable, value, field, expected, instead
):
    settings = settings_with(**{"ENDPOINT": URL, "OTEL_METRICS_EXPORTER": "otlp,prometheus", variable: value})
    assert attrgetter(field)(settings) == expected
    (ignored,) = settings.ignored
    assert variable in ignored.problem
    assert instead in ignored.instead


@pytest.mark.parametrize(
    ("variable", "value", "field", "expected"),
    [
        ("TIMEOUT", "2.5", "otlp_traces.timeout", 2.5),
        ("TIMEOUT", "10s", "otlp_traces.timeout", 10),
        ("TIMEOUT", "500ms", "otlp_traces.timeout", 0.5),
        ("TIMEOUT", "1e30", "otlp_traces.timeout", 10**6),
        ("OTEL_METRIC_EXPORT_INTERVAL", "1500.0", "push_seconds", 1.5),
        ("OTEL_METRIC_EXPORT_INTERVAL", "2m", "push_seconds", 120),
        ("OTEL_SPAN_EVENT_COUNT_LIMIT", "9" * 30, "limits.events", 2**63),
        ("OTEL_EXPORTER_PROMETHEUS_HOST", "[::1]", "prometheus", ("::1", 0)),
    ],
)
def test_a_value_with_a_plain_meaning_is_used(settings_with, variable, value, field, expected):
    settings = settings_with(**{"ENDPOINT": URL, "OTEL_METRICS_EXPORTER": "otlp,prometheus", variable: value})
    assert (attrgetter(field)(settings), settings.ignored) == (expected, ())


def test_the_general_variable_stands_in_for_a_signals_own(settings_with):
    settings = settings_with(ENDPOINT=URL, TRACES_COMPRESSION="zstd", COMPRESSION="gzip")
    assert settings.otlp_traces.compression == "gzip"
    assert settings.ignored[0].instead == "OTEL_EXPORTER_OTLP_COMPRESSION is used"
    # An address for JSON speaks HTTP.
    assert settings_with(TRACES_PROTOCOL="http/json", PROTOCOL="grpc").otlp_traces.protocol == "http/protobuf"


@pytest.mark.parametrize(
    "url", ["host:4318", "http://", "http://a:port", "http://[::1", "http://u:s3cret@a..b"]
)
def test_no_other_address_stands_in_for_a_malformed_endpoint(settings_with, url):
    settings = settings_with(ENDPOINT=url, OTEL_METRICS_EXPORTER="otlp")
    assert (settings.otlp_traces, settings.otlp_metrics, settings.otlp_logs) == (None, None, None)
    assert settings.to_files
    assert settings.prometheus
    (ignored,) = settings.ignored
    assert "s3cret" not in str(ignored)
    settings = settings_with(ENDPOINT=URL, TRACES_ENDPOINT=url)
    assert (settings.otlp_traces, settings.to_files) == (None, True)


@pytest.mark.parametrize(
    ("url", "insecure", "uses_tls"),
    [
        ("host:4317", "", True),
        ("dns:///host:4317", "true", False),
        ("unix:collector.sock", "true", False),
        ("http://host:4317", "perhaps", False),
        ("https://host:4317", "true", True),
    ],
)
def test_grpc_targets(settings_with, url, insecure, uses_tls):
    endpoint = settings_with(ENDPOINT=url, PROTOCOL="grpc", INSECURE=insecure).otlp_traces
    assert (endpoint.url, endpoint.uses_tls) == (url, uses_tls)


def test_headers_that_cannot_be_sent_are_left_out(settings_with, receiver, capfd):
    headers = "good=a%20b,line=s3cret%0Ax,euro=s3cret%E2%82%AC,a b=s3cret,\udcff=s3cret"
    sink = transport.connect(settings_with(HEADERS=headers, **receiver.variables).otlp_traces)
    sink.send(b"")
    sink.close()
    assert receiver.headers["good"] == "a b"
    (warning,) = capfd.readouterr().err.splitlines()
    assert "s3cret" not in warning + str(receiver.headers)


@pytest.mark.parametrize(
    "variables",
    [
        {"CERTIFICATE": "missing.pem"},
        {"CLIENT_CERTIFICATE": __file__, "PROTOCOL": "grpc"},
        {"OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "pigeon"},
    ],
)
def test_traces_go_to_files_if_their_exporter_cannot_be_set_up(settings_with, record, capfd, variables):
    settings_with(ENDPOINT="https://127.0.0.1:1", OTEL_LOGS_EXPORTER="none", **variables)
    with record(max_spans=1) as run:
        Training().run(3)
    assert (len(run.steps), run.dropped) == (3, {})
    assert capfd.readouterr().err.count("so traces go to local files") == 1


def test_a_host_that_cannot_be_listened_on_gives_way_to_loopback(settings_with, record):
    settings_with(OTEL_EXPORTER_PROMETHEUS_HOST="\udcff")
    with record() as run:
        assert targets(run.folder)[0].startswith("127.0.0.1:")


def test_a_job_with_the_applications_variables_exports_and_warns_once_of_each(job, http_receiver):
    variables = {
        "OTEL_TRACES_EXPORTER": "otlp,logging",
        "OTEL_METRICS_EXPORTER": "console",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "zstd",
        # The SDK raises for this one as it is imported.
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
        "OTEL_TRACES_SAMPLER_ARG": "2",
        "TRACEPARENT": "\udcff",
    }
    job.python(
        "train(range(3))",
        OTEL_TRACES_SAMPLER="parentbased_traceidratio",
        OTEL_LINK_ATTRIBUTE_COUNT_LIMIT="-1",
        OTEL_RESOURCE_ATTRIBUTES="team=research,no value",
        OTEL_EXPERIMENTAL_RESOURCE_DETECTORS="pigeon",
        OTEL_EXPORTER_OTLP_TIMEOUT="2.5",
        **variables,
    )
    assert [step.resource["team"] for step in http_receiver.steps] == ["research"] * 3
    assert [job.stderr.count(f"{name}=") for name in variables] == [1] * len(variables)
    assert job.stderr.count("so the resource goes without it") == 2
    assert job.said == job.stderr.splitlines()


def test_commands_name_the_unusable_value(settings_with):
    settings_with(ENDPOINT="host:4318")
    result = CliRunner().invoke(main, ["export", str(ROOT / "tests/data/format-1/gpu"), "--format", "otlp"])
    assert result.exit_code == 2
    assert "OTEL_EXPORTER_OTLP_ENDPOINT='host:4318' is not a URL" in result.output
    with pytest.raises(doctor._Note, match=r"is not a URL .* so traces go to local files"):
        doctor._options()
