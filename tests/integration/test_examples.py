import json
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.jobs import ROOT, eventually, fetch, free_port, torchrun
from support.receivers import HttpReceiver

EXAMPLES = ROOT / "examples"


def having(steps, name):
    return [step.number for step in steps if step.find(name)]


def test_hugging_face_trainer(job):
    job.run("python", EXAMPLES / "train_huggingface.py", OTELPROF_KEEP="all", OTELPROF_MAX_SPANS=200)
    steps = job.steps
    assert [len(step.find("backward")) for step in steps] == [2] * 40
    assert having(steps, "eval") == having(steps, "checkpoint") == [16, 31]
    assert (
        having(steps, "data") == having(steps, "forward") == having(steps, "optimizer") == list(range(1, 41))
    )
    assert not {16, 31} & {incident["number"] for incident in job.processes[0]["incidents"]}


@pytest.mark.long
def test_lightning(job):
    job.run("python", EXAMPLES / "train_lightning.py", OTELPROF_KEEP="all", OTELPROF_LEVEL="ops")
    steps = job.steps
    assert [len(step.find("backward")) for step in steps] == [1] * 45
    assert having(steps, "eval") == [0, *having(steps, "checkpoint")] == [0, 15, 30]
    assert {op.parent.name for op in steps[5].find("aten::linear")} == {"forward"}
    assert not {15, 30} & {incident["number"] for incident in job.processes[0]["incidents"]}


@pytest.mark.long
def test_ddp(job):
    job.run(*torchrun(), EXAMPLES / "train_ddp.py")
    ranks = json.loads(job.run("otelprof", "summary", "--json", OTELPROF=None).stdout)["ranks"]
    assert [rank["steps"] for rank in ranks] == [60, 60]
    assert all(rank["waiting_ns_per_step"] > 0 for rank in ranks)


@pytest.fixture
def _language_model():
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["config.json", "tokenizer.json", "*.safetensors"]
        )
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the model cannot be downloaded: {error}")


@pytest.mark.usefixtures("_language_model")
@pytest.mark.long
def test_each_request_to_two_workers_holds_its_own_ops(job):
    port = free_port()
    uvicorn = ["uvicorn", "--app-dir", EXAMPLES, "serve_fastapi:app", "--workers", "2", "--port", str(port)]

    def request(tokens):
        parent = f"00-{tokens:032x}-{1:016x}-01"
        route = "stream" if tokens % 2 else "generate"
        return fetch(f"http://127.0.0.1:{port}/{route}?prompt=Hello&tokens={tokens}", traceparent=parent)

    def application_spans():
        scopes = (scope for each in list(receiver.traces) for scope in each.resource_spans[0].scope_spans)
        return {
            span.span_id: span.name
            for scope in scopes
            for span in scope.spans
            if scope.scope.name != "otelprof"
        }

    with HttpReceiver() as receiver:
        server = job.start(
            "opentelemetry-instrument",
            *uvicorn,
            "--timeout-worker-healthcheck=120",
            OTELPROF=None,
            OTELPROF_LEVEL="ops",
            OTELPROF_MAX_SPANS=0,
            OTEL_LOGS_EXPORTER="none",
            OTEL_BSP_SCHEDULE_DELAY=100,
            **receiver.variables,
        )
        started = 0
        for line in server.stderr:
            started += "startup complete" in line
            if started == 2:
                break
        eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        with ThreadPoolExecutor(6) as clients:
            assert all("Hello" in text for text in clients.map(request, range(1, 7)))
        eventually(lambda: len(list(job.out.rglob("*.summary.json"))) == 2)
        eventually(lambda: [step.name for step in receiver.steps].count("generate") == 6)
        eventually(
            lambda: (
                sum(name in ("GET /generate", "GET /stream") for name in application_spans().values()) == 6
            )
        )
        server.terminate()
        server.communicate(timeout=60)
    requests = application_spans()
    steps = [step for step in receiver.steps if step.name == "generate"]
    assert (
        sorted(requests[step.proto.parent_span_id] for step in steps)
        == ["GET /generate"] * 3 + ["GET /stream"] * 3
    )
    for step in steps:
        assert len(step.find("aten::argmax")) == int(step.proto.trace_id.hex(), 16)
        assert step.get("gen_ai.usage.output_tokens") == int(step.proto.trace_id.hex(), 16)
        assert step.get("gen_ai.request.model") == "distilbert/distilgpt2"
    assert len(job.processes) == 2


def test_the_tutorial_s_blocks_work_when_pasted_whole(job):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    pasted = "".join(each for each in blocks if "curl" in each or "otelprof capture" in each)
    port = free_port()
    pasted = pasted.replace("9464", str(port)).replace("examples/", f"{ROOT}/examples/")
    job.run("bash", "-ec", pasted + "kill $!", OTELPROF=None, OTEL_EXPORTER_PROMETHEUS_PORT=port)
    assert "otelprof_phase_seconds_total{" in job.stdout
    assert "will keep its next 3 steps" in job.stdout


def test_capture_waits_for_a_job_that_is_starting(job):
    process = job.start("python", job.script("time.sleep(1); train(until('never'))"))
    assert "will keep" in job.run("otelprof", "capture", str(process.pid), OTELPROF=None).stdout
    assert "is starting" in job.stderr
