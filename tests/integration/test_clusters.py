"""What launchers, shared folders and other people's backends need."""

import json
import shutil
import stat

import pytest
import requests
from google.rpc.status_pb2 import Status
from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp
from support.jobs import ROOT, eventually, scrape, targets, torchrun

from otelprof.core import identity
from otelprof.core.identity import Identity
from otelprof.core.settings import Settings
from otelprof.export.otlp import deltas, transport


@pytest.mark.parametrize(
    "inner",
    [
        {"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_SIZE": "8"},
        {"PMI_RANK": "5", "MPI_LOCALRANKID": "1", "PMI_SIZE": "8"},
    ],
)
def test_mpi_inside_an_allocation_gives_the_rank(inner, monkeypatch):
    for name, value in {"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURM_NTASKS": "2", **inner}.items():
        monkeypatch.setenv(name, value)
    found = Identity("run", "service", "").with_current_rank()
    assert (found.rank, found.local_rank, found.world_size) == (5, 1, 8)


def test_the_tasks_of_one_launch_share_an_id_that_no_other_launch_has(monkeypatch):
    def run_id(**variables):
        with monkeypatch.context() as task:
            for name, value in {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", **variables}.items():
                task.setenv(name, value)
            return identity.first_run_id()

    def on_two_hosts(**variables):
        (shared,) = {run_id(OTELPROF_LAUNCH_ID=host, **variables) for host in "ab"}
        return shared

    ids = [
        on_two_hosts(SLURM_STEP_ID="0"),
        on_two_hosts(SLURM_STEP_ID="1"),
        on_two_hosts(SLURM_STEP_ID="0", SLURM_RESTART_COUNT="1"),
        *(on_two_hosts(OMPI_COMM_WORLD_RANK="0", PMIX_NAMESPACE=name) for name in "12"),
        # An interactive shell is one step with one task.
        *(run_id(SLURM_STEP_ID="0", SLURM_STEP_NUM_TASKS="1", OTELPROF_LAUNCH_ID=name) for name in "ab"),
    ]
    assert len(set(ids)) == len(ids)


@pytest.mark.long
def test_a_restart_stays_in_its_run_and_the_next_launch_does_not(job):
    script = job.script("""
        import torch.distributed as dist
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        # As on two hosts, which each propose an id of their own.
        os.environ["OTELPROF_LAUNCH_ID"] = str(os.getpid())
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        dist.init_process_group(
            "gloo", store=dist.PrefixStore(attempt, store), rank=int(os.environ["RANK"]), world_size=2
        )
        train(range(3))
        dist.barrier()
        if attempt == "0" and dist.get_rank() == 1:
            raise ValueError("bad batch")
        """)
    job.run("python", job.script("train(range(2))", "earlier.py"), TORCHELASTIC_RUN_ID="fixed")
    earlier = job.summary["run_id"]
    job.run(*torchrun(), "--rdzv-id", "fixed", "--max-restarts", "1", script)
    found = json.loads(job.run("otelprof", "summary", "out/fixed", "--json").stdout)
    assert f"also holds {earlier}." in job.stderr
    assert (found["scheduler_id"], found["attempt"], found["finished"]) == ("fixed", 1, True)
    assert [(each["rank"], each["attempt"]) for each in found["ranks"]] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert "on rank 1: ValueError: bad batch" in found["verdict"]
    assert "That was attempt 0" in found["verdict"]
    assert (job.out / "fixed").resolve() == job.out / found["run_id"]
    (job.out / "fixed").unlink()
    assert json.loads(job.run("otelprof", "summary", "out/fixed", "--json").stdout) == found


def test_under_the_operator_each_worker_is_an_instance_of_the_applications_service(job, http_receiver):
    script = job.script("""
        import otelprof
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider

        otelprof.start()
        tracer = TracerProvider(resource=Resource.create({"service.name": "shop"})).get_tracer("app")
        with tracer.start_as_current_span("request"), otelprof.step("predict"):
            torch.ones(1)
        list(until("seen"))
        """)
    process = job.start(
        "python",
        script,
        OTEL_RESOURCE_ATTRIBUTES="service.namespace=prod,service.instance.id=prod.pod.main",
        OTEL_METRICS_EXPORTER="otlp,prometheus",
        SLURM_JOB_ID="7",
    )
    eventually(lambda: any('"job": "shop"' in each.read_text() for each in job.out.glob("targets/*.json")))
    (info,) = (each.labels for each in scrape(*targets(job.out)) if each.name == "otelprof_info")
    assert (info["scheduler_id"], info["attempt"]) == ("7", "0")
    job.touch("seen")
    job.finish(process)
    (traced,) = (step.resource for step in http_receiver.steps if step.name == "predict")
    resource = http_receiver.metrics[-1].resource_metrics[0].resource
    pushed = {each.key: each.value.string_value for each in resource.attributes}
    for each in (traced, pushed):
        assert (each["service.name"], each["service.instance.id"]) == ("shop", f"prod.pod.main:{process.pid}")
    assert (traced["service.namespace"], pushed.get("service.namespace")) == ("prod", None)


def test_a_strict_umask_hides_the_run_but_not_its_target(job):
    job.python(
        """
        os.umask(0o027)
        import glob, otelprof
        with otelprof.profile():
            train(range(3))
            (target,) = glob.glob("out/targets/*.json")
            print(*(oct(os.stat(each).st_mode & 0o777) for each in ("out", "out/targets", target)))
        """,
        OTELPROF=None,
    )
    assert job.stdout.split() == ["0o755", "0o755", "0o644"]
    assert [stat.S_IMODE(each.stat().st_mode) for each in job.out.glob("*/*.summary.json")] == [0o640]


def test_a_summary_lists_the_other_runs_of_its_folder(job):
    for name in ("4711", "4712"):
        shutil.copytree(ROOT / "tests/data/format-1/gpu", job.out / name, copy_function=shutil.copy)
    assert "also holds 4711." in job.run("otelprof", "summary").stderr
    assert job.run("otelprof", "summary", "out/4711").stderr == ""


@pytest.mark.parametrize(("given", "seconds"), [("30", 30), ("999", 999), ("1000", 1), ("30000", 30)])
def test_timeouts_and_the_python_sdks_names(given, seconds, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", given)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp_proto_grpc")
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "otlp_proto_http")
    settings = Settings.from_environment()
    assert (settings.otlp_traces.timeout, settings.named_exporters) == (seconds, ())
    assert (settings.otlp_traces.protocol, settings.otlp_metrics.protocol) == ("grpc", "http/protobuf")


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/x-protobuf", Status(message="token s3cret has expired").SerializeToString()),
        ("text/plain", b"token s3cret\nhas expired"),
    ],
)
def test_a_refusal_gives_the_servers_reason_and_no_secret(kind, body, monkeypatch):
    response = requests.Response()
    response.status_code, response.headers["Content-Type"], response._content = 401, kind, body
    monkeypatch.setattr(requests.Session, "post", lambda *args, **options: response)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20s3cret")
    with pytest.raises(transport.Undelivered, match=r"^HTTP 401: token \.\.\. has expired$"):
        transport.connect(Settings.from_environment().otlp_traces).send(b"")


def test_deltas_add_up_to_the_totals(job, http_receiver):
    job.python(
        "train(time.sleep(0.02) for _ in range(120))",
        OTEL_METRICS_EXPORTER="otlp",
        OTEL_METRIC_EXPORT_INTERVAL=200,
        OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE="Delta",
    )
    pushed = [
        metric.histogram
        for request in http_receiver.metrics
        for metric in request.resource_metrics[0].scope_metrics[0].metrics
        if metric.HasField("histogram")
    ]
    assert {each.aggregation_temporality for each in pushed} == {otlp.AGGREGATION_TEMPORALITY_DELTA}
    assert sum(each.data_points[0].count for each in pushed) == 119


def test_a_delta_starts_where_the_last_ended_and_gauges_stay():
    def metrics(time, value):
        points = [otlp.NumberDataPoint(start_time_unix_nano=1, time_unix_nano=time, as_double=value)]
        return [
            otlp.Metric(name="total", sum=otlp.Sum(data_points=points)),
            otlp.Metric(name="level", gauge=otlp.Gauge(data_points=points)),
        ]

    total, level = deltas.since(metrics(10, 3), metrics(20, 8))
    assert (total.sum.data_points[0].start_time_unix_nano, total.sum.data_points[0].as_double) == (10, 5)
    assert level == metrics(20, 8)[1]


def test_a_query_with_exemplars_is_its_panels_first():
    panels = json.loads((ROOT / "deploy/grafana/dashboards/overview.json").read_text())["panels"]
    places = [
        place for each in panels for place, query in enumerate(each["targets"]) if query.get("exemplar")
    ]
    assert places == [0, 0]
