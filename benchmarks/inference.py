"""What the defaults add to a model's call and to `generate`, and 1,000 sampled requests a second."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from opentelemetry.sdk.trace import TracerProvider

from benchmarks import harness
from otelprof.ingest.stored import folders

SERVER = """
import sys, time, torch
from opentelemetry.sdk.trace import TracerProvider

torch.set_num_threads(1)
tracer, model, batch = TracerProvider().get_tracer("server"), torch.nn.Linear(64, 64), torch.ones(1, 64)
start = time.monotonic()
for request in range(int(sys.argv[1])):
    time.sleep(max(start + request / 1000 - time.monotonic(), 0))
    with tracer.start_as_current_span("request"), torch.inference_mode():
        model(batch)
    if request % 1000 == 999:
        print(time.monotonic() - start, flush=True)
sys.stdin.readline()
"""


def _added(call, warm_up, calls, rounds):
    """For each round, the mean time without otelprof, and what a control and the defaults add to it."""

    def mean(session):
        with session:
            return statistics.fmean(harness.step_times(call, warm_up, calls))

    times = harness.take_turns(
        {
            "off": lambda: mean(contextlib.nullcontext()),
            "control": lambda: mean(contextlib.nullcontext()),
            "defaults": lambda: mean(harness.recording_alone()),
        },
        max(round(rounds), 5),
    )
    off = times.pop("off")
    return off, {name: [a - b for a, b in zip(each, off, strict=True)] for name, each in times.items()}


def _row(what, values, unit, target=None):
    middle, low, high = harness.with_interval(values, statistics.median)
    verdict = harness.against(middle, target) if target else ""
    return what, f"{middle:+.1f} {unit} ({low:+.1f} to {high:+.1f})", verdict


def _model_call(effort):
    model, batch = torch.nn.Linear(64, 64), torch.ones(1, 64)
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("server")

    def request():
        with tracer.start_as_current_span("request"):
            model(batch)

    for what, call in (("a model's call", lambda: model(batch)), ("the same under a sampled span", request)):
        with torch.inference_mode():
            _, added = _added(call, 500, 2000, 40 * effort)
        for name, times in added.items():
            yield _row(f"{what}, {name}", [time / 1e3 for time in times], "us", 30 * (name == "defaults"))


def _generate(effort):
    from transformers import AutoModelForCausalLM

    model, prompt = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), torch.arange(8)[None]
    options = {
        "min_new_tokens": 8,
        "max_new_tokens": 8,
        "pad_token_id": 0,
        "attention_mask": torch.ones(1, 8),
    }
    off, added = _added(lambda: model.generate(prompt, **options), 3, 4, 50 * effort)
    for name, times in added.items():
        shares = [100 * time / base for time, base in zip(times, off, strict=True)]
        what = f"generate, 8 tokens in {statistics.median(off) / 1e6:.0f} ms, {name}"
        yield _row(what, shares, "%", 1 * (name == "defaults"))


def _load(seconds):
    folder = os.path.join(os.environ["OTELPROF_DIR"], "load")
    variables = {**os.environ, "OTELPROF": "1", "OTELPROF_DIR": folder}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    memory = {"job": [], "exporter": []}
    with subprocess.Popen([sys.executable, "-c", SERVER, str(1000 * seconds)], env=variables, **pipes) as job:
        for second in range(seconds):
            elapsed = float(job.stdout.readline())
            if second >= seconds // 2:
                memory["job"].append(harness.mebibytes(job.pid, "VmRSS"))
                memory["exporter"].append(harness.mebibytes(harness.exporter_of(job.pid), "VmRSS"))
        time.sleep(1)
        job.communicate(b"\n")
    (process,) = folders.latest(Path(folder)).processes
    yield "load: requests a second", f"{1000 * seconds / elapsed:.0f} for {seconds} s", ""
    for name, sizes in memory.items():
        yield f"load: the {name}'s memory in the second half", f"{min(sizes):.1f} to {max(sizes):.1f} MiB", ""
    yield (
        "load: steps counted, spans exported",
        f"{process.steps['infer'].steps:,}, {process.exported_spans:,}",
        "",
    )
    yield "load: dropped", str(process.dropped or "nothing"), ""


def run(effort):
    rows = [*_model_call(effort), *_generate(effort), *_load(max(round(200 * effort), 20))]
    harness.show("Inference", ["", "median (95 % interval)", "target"], rows)
