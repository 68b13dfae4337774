"""From an alert to the slow step's trace, and the files in deploy/grafana."""

import contextlib
import json
import re
import runpy
import subprocess
import time
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml
from support import doubles
from support.jobs import ROOT, eventually, installed, program, torchrun
from support.stack import DEPLOY, Stack

DASHBOARDS = {file.name: json.loads(file.read_text()) for file in sorted((DEPLOY / "dashboards").iterdir())}
PANELS = [panel for board in DASHBOARDS.values() for panel in board["panels"]]
ALERTS = yaml.safe_load((DEPLOY / "rules/alerts.yml").read_text())["groups"][0]["rules"]

JOB = """
import gpu, otelprof, threading, torch.distributed as dist

dist.init_process_group("gloo")
gemm = gpu.op("gemm", lambda: gpu.launch("gemm"))

def serve():
    from otelprof import _native
    while True:
        with otelprof.step("generate"):
            _native.note_first_token(_native.running_step())
            _native.note_tokens(_native.running_step(), 1, 2, 1, 1)
        time.sleep(0.5)

class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        slowed = 0
        while True:
            slowed += os.path.exists("slow") and dist.get_rank() == 1
            time.sleep(0.6 if slowed == 1 else 0.2 if slowed else 0.04)
            gemm()
            otelprof.count("samples")
            yield torch.ones(4)

otelprof.start(level="ops")
if dist.get_rank() == 0:
    threading.Thread(target=serve, daemon=True).start()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
train(torch.utils.data.DataLoader(Samples()), model)
"""


def filled_in(expression):
    is_of_requests = "_token_" in expression or "in_flight" in expression
    values = {
        "$job": "train",
        "$run": ".*",
        "$step": "generate" if is_of_requests else "train",
        "$__range": "5m",
        "$rank": ".*",
        "$__rate_interval": "20s",
    }
    return re.sub(r"\$\w+", lambda variable: values[variable[0]], expression)


@pytest.mark.long
def test_from_an_alert_to_the_trace_of_the_slow_step(job):
    with Stack(job.folder) as stack:
        stack.start_jaeger()
        stack.start_prometheus()
        started = time.time()
        variables = {**doubles.variables(), "SIMGPU_HOT": 0, **stack.variables, "OTELPROF": None}
        job.start(*torchrun(), job.script(JOB), **variables)
        history = "count_over_time(otelprof:run:step_seconds:mean5m[3m]) > 60"
        eventually(lambda: stack.ask("query", query=history)["result"], 120)
        job.touch("slow")

        def fired(name):
            return next((alert for alert in stack.alerts if alert["labels"]["alertname"] == name), None)

        regressed = eventually(lambda: fired("OtelprofStepTimeRegressed"))
        assert re.fullmatch(
            r"train: train steps take [\d.]+ times as long .*", regressed["annotations"]["summary"]
        )
        assert eventually(lambda: fired("OtelprofStraggler"))["labels"]["rank"] == "1"

        (graph,) = (
            panel
            for panel in DASHBOARDS["overview.json"]["panels"]
            if (panel["title"], panel["type"]) == ("Step time", "timeseries")
        )
        (clickable,) = (target["expr"] for target in graph["targets"] if target.get("exemplar"))
        series = stack.ask("query_exemplars", query=filled_in(clickable), start=started, end=time.time())
        dots = [dot for each in series if each["seriesLabels"]["rank"] == "1" for dot in each["exemplars"]]
        roots = [
            {tag["key"]: tag["value"] for tag in span["tags"]}
            for dot in dots
            if float(dot["value"]) > 0.5
            for span in stack.trace(dot["labels"]["trace_id"])
            if not span["references"]
        ]
        assert any(root.get("otelprof.step.cause") == "data" for root in roots), roots

        def has_data(query):
            return any(
                each["value"][1] != "NaN" for each in stack.ask("query", query=filled_in(query))["result"]
            )

        without_data = [target["expr"] for panel in PANELS for target in panel["targets"]]

        def each_has_had_data():
            without_data[:] = (query for query in without_data if not has_data(query))
            return not without_data

        # The series of groups come and go, since the shortened windows fit between their updates.
        with contextlib.suppress(AssertionError):
            eventually(each_has_had_data, 40)
        assert without_data == []
        for board in DASHBOARDS.values():
            assert stack.ask("query", query=filled_in(board["annotations"]["list"][0]["expr"]))["result"]
        for variable in DASHBOARDS["overview.json"]["templating"]["list"][1:]:
            source, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert stack.ask(f"label/{label}/values", **{"match[]": filled_in(source)})
        assert {rule["health"] for group in stack.ask("rules")["groups"] for rule in group["rules"]} == {"ok"}
        assert [alert for alert in stack.alerts if alert["labels"]["severity"] == "critical"] == []


@pytest.mark.slow
def test_each_alert_has_a_case_that_fires_a_near_one_and_a_runbook_entry():
    subprocess.run([program("promtool"), "test", "rules", DEPLOY / "tests/alerts.yml"], check=True)
    tests = yaml.safe_load((DEPLOY / "tests/alerts.yml").read_text())["tests"]
    cases = {
        (case["alertname"], bool(case["exp_alerts"])) for test in tests for case in test["alert_rule_test"]
    }
    assert cases == {(alert["alert"], fires) for alert in ALERTS for fires in (True, False)}
    entries = re.findall(r"^## (Otelprof\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert [f"docs/runbook.md#{entry.lower()}" for entry in entries] == [
        a["annotations"]["runbook"] for a in ALERTS
    ]


def test_alerts_link_to_dashboards_that_exist_and_to_their_own_entries():
    runbook = json.loads((DEPLOY / "runbook/runbook.json").read_text())
    generator = runpy.run_path(str(DEPLOY / "generate.py"))
    assert json.loads(generator["encoded"](generator["runbook"]())) == runbook, "run `make dashboards`"
    titles = {panel["id"]: panel["title"] for panel in runbook["panels"]}
    for alert in ALERTS:
        links = alert["annotations"]
        uid, panel = re.search(r"/d/([\w-]+)\?viewPanel=(\d+)", links["runbook_url"]).groups()
        assert (uid, titles[int(panel)]) == (runbook["uid"], alert["alert"])
        assert re.search(r"/d/([\w-]+)", links["dashboard_url"])[1] in {
            each["uid"] for each in DASHBOARDS.values()
        }


def test_the_dashboards_are_generated_and_fit_grafanas_model():
    models = pytest.importorskip("grafana_foundation_sdk.models.dashboard")
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.cog.plugins import register_default_plugins

    generated = runpy.run_path(str(DEPLOY / "generate.py"))["files"]()
    assert {name: json.loads(text) for name, text in generated.items()} == DASHBOARDS, "run `make dashboards`"
    register_default_plugins()
    for board in DASHBOARDS.values():
        assert json.loads(JSONEncoder().encode(models.Dashboard.from_json(board))) == board
    assert all(panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in PANELS)


def test_traceql_parses():
    links = [link["url"] for panel in PANELS for link in panel["fieldConfig"]["defaults"].get("links", [])]
    links = [link for link in links if link.startswith("/explore")]
    searches = [json.loads(parse_qs(urlsplit(link).query)["panes"][0])["a"]["queries"][0] for link in links]
    queries = [search["query"] for search in searches if search["queryType"] == "traceql"]
    queries += re.findall(r"```traceql\n(.*?)\n```", (ROOT / "docs/deployment.md").read_text())
    script = """
    const {parser} = require("@grafana/lezer-traceql");
    for (const query of process.argv.slice(1)) console.log(!parser.parse(query).toString().includes("⚠"));
    """
    done = subprocess.run(
        [program("node"), "-e", script, *queries, "{ span.x = }"],
        cwd=installed("traceql"),
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["true"] * 2 + ["false"], done.stderr


@pytest.fixture(params=["jaeger", "tempo"])
def traces(request):
    return request.param


@pytest.fixture
def services(traces, monkeypatch):
    for name in ("OTELPROF_TRACES", "COMPOSE_PROFILES"):
        monkeypatch.delenv(name, raising=False)
        if traces == "tempo":
            monkeypatch.setenv(name, traces)
    command = [program("docker-compose"), "-f", DEPLOY / "compose.yml", "config", "--format", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["services"]


def test_the_compose_file_is_valid_pinned_and_on_loopback(traces, services):
    assert ("tempo" in services) == (traces == "tempo")
    assert all(re.search(r":v?\d+\.\d+\.\d+$", service["image"]) for service in services.values())
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {
        "127.0.0.1"
    }
    mounts = [mount["source"] for service in services.values() for mount in service.get("volumes", [])]
    shipped = [DEPLOY / mount for mount in mounts if mount.startswith(str(DEPLOY))]
    assert all(path.exists() for path in shipped)
    metrics, backend = (
        yaml.safe_load(path.read_text())["datasources"][0]
        for path in shipped
        if path.parent.name == "datasources"
    )
    assert metrics["jsonData"]["exemplarTraceIdDestinations"] == [
        {"name": "trace_id", "datasourceUid": backend["uid"]}
    ]
    assert backend["type"] == traces


def test_the_collector_and_grafana_reach_a_store_that_is_bounded_and_on_a_volume(traces, services):
    collector, store, source = (
        yaml.safe_load((DEPLOY / file).read_text())
        for file in ("collector.yml", f"{traces}.yml", f"datasources/{traces}.yml")
    )
    if traces == "jaeger":
        receivers = store["receivers"]
        queries = store["extensions"]["jaeger_query"]["http"]["endpoint"]
        badger = store["extensions"]["jaeger_storage"]["backends"]["disk"]["badger"]
        folders, lifetime = badger["directories"].values(), badger["ttl"]["spans"]
        assert badger["ephemeral"] is False
    else:
        receivers = store["distributor"]["receivers"]
        queries = f"0.0.0.0:{store['server']['http_listen_port']}"
        folders = [store["storage"]["trace"][part]["path"] for part in ("local", "wal")]
        lifetime = store["overrides"]["defaults"]["compaction"]["block_retention"]
    inside = {
        f"127.0.0.1:{port['published']}": f"0.0.0.0:{port['target']}" for port in services[traces]["ports"]
    }
    (exporter,) = collector["service"]["pipelines"]["traces"]["exporters"]
    exporter = re.sub(r"\$\{env:(\w+).*\}", lambda m: services["collector"]["environment"][m[1]], exporter)
    sent_to = collector["exporters"][exporter]["endpoint"]
    assert inside[sent_to] == receivers["otlp"]["protocols"]["grpc"]["endpoint"]
    assert inside[urlsplit(source["datasources"][0]["url"]).netloc] == queries
    (volume,) = (mount["target"] for mount in services[traces]["volumes"] if mount["type"] == "volume")
    assert all(folder.startswith(f"{volume}/") for folder in folders)
    assert lifetime == "48h"
