"""Real GPU traces with known answers. They are not part of the project: set PUBLIC_TRACES to their folder."""

import gzip
import json
import os
from collections import Counter
from pathlib import Path

import pytest
from support.jobs import ROOT
from support.receivers import HttpReceiver
from support.traces import summary_of

import otelprof

FOLDER = Path(os.environ.get("PUBLIC_TRACES") or ROOT.parent / "shared/traces")
EVIDENCE = FOLDER.with_name("evidence")
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the public traces are not here")
EXPECTED = json.loads((FOLDER / "expected.json").read_text()) if FOLDER.is_dir() else {}
if EXPECTED:
    # The list says 56. One more `aten::mul` has the very times of the `reducer::mul_out` that called it, and
    # the list gives its kernel to that caller, which in every other call launches nothing itself.
    EXPECTED["two-ranks-1.json.gz"]["kernels_by_top_launching_ops"]["aten::mul"] = 57


def launching_op(span):
    while span and span.kind != "op":
        span = span.parent
    return span


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.slow
def test_every_figure_comes_out_of_the_spans(name, imported, monkeypatch):
    with HttpReceiver() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        run = imported.paths(FOLDER / name)
    run.steps = receiver.steps
    spans, expected = run.spans, EXPECTED[name]
    kinds = Counter(span.kind for span in spans)
    kernels = [span for span in spans if span.kind == "kernel"]
    by_op = Counter(op.name for op in map(launching_op, kernels) if op)
    assert {
        "rank": run.steps[0].resource["pytorch.rank"],
        "profiler_steps": sum(step.name == "train" for step in run.steps),
        "kernels": kinds["kernel"],
        "memcpys": kinds["memcpy"],
        "memsets": kinds["memset"],
        "kernel_ns": sum(span.duration for span in kernels),
        "first_kernel_unix_ns": min((span.start for span in kernels), default=None),
        "aten_ops": sum(span.name.startswith("aten::") for span in spans),
        "kernels_launched_in_an_op": by_op.total(),
        "kernels_by_top_launching_ops": {op: by_op[op] for op in expected["kernels_by_top_launching_ops"]},
    } == {**expected, "rank": expected["rank"] or 0}
    assert by_op["torch::distributed::reducer::mul_out"] == 0
    assert (run.status, run.processes[0]["dropped"]) == (0, [])


@pytest.mark.parametrize(
    ("name", "frame"),
    [
        ("clean", "model.py(12): forward"),
        ("backslashes", r"lib\utils\nets\model.py(12): forward"),
        ("bare-quotes", '{"width": "16"}(12): forward'),
        ("control-character", "model.py(12): for\x02\tward"),
        ("not-utf8", "model.py(12): \ufffd\ufffd"),
        ("open-array", "model.py(12): forward"),
        ("cut-short", "model.py(12): forward"),
    ],
)
def test_damaged_files(name, frame, imported):
    run = imported.paths(FOLDER / f"damaged/{name}.json")
    (step,) = run.steps
    kernel, whole = run.one("gemm_kernel"), name != "cut-short"
    assert (step.number, kernel.start, kernel.duration) == (3, 1760000000000070003, 200_500)
    assert kernel.ancestors() == ["cudaLaunchKernel", "aten::mm", frame, "train"]
    assert (len(step.find("aten::relu")), "ends early" in run.said) == (whole, not whole)


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("alexnet-no-steps", "in aten::to (cudaDeviceGetStreamPriorityRange)"),
        ("ddp-nccl", "idle 76% of the time"),
        ("large-with-memory", "too small for their launches"),
        ("old-categories", "in cudaLaunchKernel"),
        ("range-counters", "range profiler"),
        ("rocm", "in aten::add_ (hipLaunchKernel)"),
        ("triton", "in Torch-Compiled Region"),
        ("two-ranks-0", "idle 55% of the time"),
        ("two-ranks-1", "idle 53% of the time"),
    ],
)
def test_breakdown_and_verdict(name, verdict):
    summary = summary_of(FOLDER / f"{name}.json.gz")
    expected = json.loads((FOLDER / "breakdown.json").read_text()).get(f"{name}.json.gz")
    assert [each["breakdown"] for each in summary["devices"]] == ([expected] if expected else [])
    assert verdict in summary["verdict"]


@pytest.mark.parametrize("name", ["alexnet-no-steps.json.gz", "rocm.json.gz", "two-ranks-0.json.gz"])
def test_the_profile_has_all_the_time_of_the_kernels(name):
    kernels = otelprof.load(FOLDER / name).sql(
        "SELECT sum(device_ns) FROM profile WHERE kernel NOT ILIKE 'mem%'"
    )
    assert kernels.fetchall() == [(pytest.approx(EXPECTED[name]["kernel_ns"], rel=1e-3),)]


@pytest.mark.parametrize("name", ["alexnet-no-steps", "ddp-nccl", "triton", "two-ranks-0"])
def test_a_findings_interval_lies_in_what_it_names(name):
    file = FOLDER / f"{name}.json.gz"
    trace = json.loads(gzip.decompress(file.read_bytes()))
    findings = [each for each in summary_of(file)["findings"] if each["kind"] != "waste"]
    assert findings
    for finding in findings:
        start, end = (
            (each - trace.get("baseTimeNanoseconds", 0)) / 1000 for each in finding["interval_unix_ns"]
        )
        named = (each for each in trace["traceEvents"] if finding["blamed"] in each.get("name", ""))
        assert any(each["ts"] < end and start < each["ts"] + each.get("dur", 0) for each in named), finding


@pytest.mark.skipif(not EVIDENCE.is_dir(), reason="the evidence is not here")
class TestFilesThatAreEasyToMisread:
    def test_calls_on_the_lane_of_a_device_are_no_second_process_and_inference_is_no_training(self):
        summary = summary_of(EVIDENCE / "misread/mtia-inference.json.gz")
        assert ([rank["pid"] for rank in summary["ranks"]], summary["training_share"]) == ([865], None)
        assert "OTELPROF_STEP_RANGE" in summary["advice"]

    @pytest.mark.slow
    def test_copies_among_kernels_are_copies_and_no_cuda_is_advised_without_it(self, imported):
        run = imported.paths(EVIDENCE / "misread/mtia-training.json.gz", "--max-spans", "10")
        kernels = sum(each["calls"] for each in run.processes[0]["steps"]["train"]["kernels"].values())
        summary = summary_of(EVIDENCE / "misread/mtia-training.json.gz")
        parts = summary["devices"][0]["breakdown"]
        assert kernels == 3453
        shares = [parts[key] / parts["span_ns"] for key in ("idle_ns", "compute_ns")]
        assert shares == pytest.approx([0.424, 0.548], abs=0.003)
        assert not any("CUDA" in each["advice"] for each in summary["findings"])

    def test_a_long_first_step_is_start_up_and_a_loader_has_its_workers(self):
        summary = summary_of(EVIDENCE / "misread/resnet-no-steps.json.gz")
        train = summary["steps"][0]
        assert (round(train["start_up_ns"] / 1e9, 1), train["percentiles_ns"]["max"] < 1e9) == (4.8, True)
        assert "workers do not keep up" in summary["advice"]
