"""From a slow request's span to its step, phase and line, in servers that have no profiler code."""

import contextlib
import json
import os
import signal
import urllib.request

import pytest
from support.jobs import eventually, free_port
from support.receivers import HttpReceiver

MODEL = """
class Model(torch.nn.Linear):
    def forward(self, batch, delay):
        time.sleep(delay)  # The slow line.
        return super().forward(batch)

model = Model(4, 4)

@torch.inference_mode()
def predict(request):
    return model(torch.ones(4), request["delay"]).tolist()
"""
FASTAPI = """
import fastapi
app = fastapi.FastAPI()

@app.post("/predict")
def route(request: dict):
    return predict(request)
"""
LITSERVE = """
import litserve

class Api(litserve.LitAPI):
    def predict(self, request):
        return predict(request)

if __name__ == "__main__":
    server = litserve.LitServer(Api(), accelerator="cpu")
    server.run(host="127.0.0.1", port=int(sys.argv[1]), generate_client_file=False)
"""
GUNICORN = (
    "gunicorn --preload --no-control-socket -k uvicorn.workers.UvicornWorker --bind 127.0.0.1:{} app:app"
)


@pytest.mark.parametrize(
    ("code", "command"),
    [(FASTAPI, "uvicorn app:app --port {}"), (FASTAPI, GUNICORN), (LITSERVE, "python app.py {}")],
    ids=["uvicorn", "gunicorn", "litserve"],
)
@pytest.mark.long
def test_a_slow_request_leads_to_its_line(code, command, job):
    port, script = free_port(), job.folder / job.script(MODEL + code, "app.py")

    def request(trace, delay):
        headers = {"traceparent": f"00-{trace:032x}-{1:016x}-01", "Content-Type": "application/json"}
        body = json.dumps({"delay": delay}).encode()
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(
                urllib.request.Request(f"http://127.0.0.1:{port}/predict", body, headers)
            ).read()

    def requests():
        for each in list(receiver.traces):
            (resource,) = each.resource_spans
            service = next(
                a.value.string_value for a in resource.resource.attributes if a.key == "service.name"
            )
            spans = (span for scope in resource.scope_spans for span in scope.spans)
            yield from ((span.span_id, service) for span in spans if span.name == "POST /predict")

    with HttpReceiver() as receiver:
        server = job.start(
            "opentelemetry-instrument",
            *command.format(port).split(),
            OTELPROF=None,
            OTEL_LOGS_EXPORTER="none",
            OTEL_BSP_SCHEDULE_DELAY=100,
            **receiver.variables,
        )
        eventually(lambda: request(1, 0), 120)
        assert all(request(trace, 1.5 if trace == 14 else 0.005) for trace in range(2, 15))
        (step,) = eventually(
            lambda: [each for each in receiver.steps if int(each.proto.trace_id.hex(), 16) == 14]
        )
        service = eventually(lambda: dict(requests()).get(step.proto.parent_span_id))
        os.killpg(server.pid, signal.SIGKILL)
    line = next(n for n, text in enumerate(script.read_text().splitlines(), 1) if "The slow line" in text)
    assert (step.name, step.get("otelprof.step.cause"), step.resource["service.name"]) == (
        "infer",
        "code",
        service,
    )
    assert step.get("otelprof.step.explanation").endswith(f"of forward at app.py:{line} in Model.forward")
