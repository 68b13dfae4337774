"""What `otelprof summary` makes of the GPU work in made-up trace files."""

import gzip
import json

import pytest
from support.traces import document, event, kernel, launch, mark, op, summary_of


@pytest.fixture
def summary(tmp_path):
    def of(*events, steps=None):
        """`steps` gives one step's events, from its number and its start. Steps take 10 ms."""
        for number in range(4 if steps else 0):
            events += (mark(number, 10_000 * number, 10_000), *steps(number + 1, 10_000 * number))
        (tmp_path / "trace.json").write_text(document(*events))
        return summary_of(tmp_path / "trace.json")

    return of


def titles(summary):
    return {each["kind"]: each["title"] for each in summary["findings"]}


def test_a_busy_device_has_no_finding_and_nothing_is_written(summary, tmp_path):
    found = summary(steps=lambda n, at: [launch(at + 1, n), kernel("gemm", at + 50, 9950, n)])
    assert (found["findings"], found["devices"][0]["busy_share"]) == ([], 0.995)
    assert [file.name for file in tmp_path.iterdir()] == ["trace.json"]


def test_a_device_behind_its_host_is_observed_no_longer_than_the_file_lasts(summary):
    found = summary(
        mark(0, 0, 10_000), launch(9000, 1), kernel("gemm", 9010, 990, 1), kernel("early", 0, 8960)
    )
    assert found["devices"][0]["busy_share"] == 0.995


@pytest.mark.parametrize(
    ("host", "text"),
    [
        (("user_annotation", "enumerate(DataLoader)#_Iter.__next__"), "6.0 ms of that waiting for data"),
        (("cpu_op", "aten::nonzero"), "6.0 ms of that in aten::nonzero"),
        (
            ("python_function", "src/train.py(12): augment"),
            "6.0 ms of that in Python at train.py:12 in augment",
        ),
    ],
)
def test_a_gap_is_given_to_what_the_host_was_doing(host, text, summary):
    found = summary(
        steps=lambda n, at: [event(*host, at, 6000), launch(at + 6000, n), kernel("k", at + 6010, 3990, n)]
    )
    assert "cuda:0 is idle 60% of the time" in found["verdict"]
    assert text in found["verdict"]


def test_a_synchronisation_costs_the_gaps_that_follow_it(summary):
    def step(n, at):
        yield from (launch(at + 3000, n), kernel("k", at + 3000, 7000, n))
        yield event("python_function", "train.py(40): log_loss", at + 3100, 6900)
        yield op("aten::item", at + 3200, 6800)
        yield event("cuda_runtime", "cudaStreamSynchronize", at + 3200, 6800)

    first = summary(steps=step)["findings"][0]
    assert (first["kind"], first["share"]) == ("gpu_sync", 9 / 40)
    assert "in aten::item (cudaStreamSynchronize) at train.py:40 in log_loss" in first["title"]


def test_work_that_was_queued_in_time_is_not_blamed_on_the_host(summary):
    found = summary(steps=lambda n, at: [launch(at, n), kernel("k", at + 5000, 5000, n)])
    assert (found["findings"], found["devices"][0]["breakdown"]["idle_ns"]) == ([], 15_000_000)


def test_small_kernels_communication_copies_and_tensor_cores(summary):
    def step(n, at):
        for each in range(50):
            yield from (op("aten::add_", at + 100 * each, 90), launch(at + 100 * each + 80, 100 * n + each))
            yield kernel("add", at + 100 * each + 95, 5, 100 * n + each)
        yield from (op("aten::to", at + 5000, 10), launch(at + 5001, 100 * n + 50))
        yield kernel(
            "Memcpy HtoD (Pageable -> Device)",
            at + 5010,
            1000,
            100 * n + 50,
            category="gpu_memcpy",
            bytes=2**20,
        )
        yield kernel("ampere_sgemm_128x64_nn", at + 6010, 2000)
        yield kernel("ncclDevKernel_AllReduce(args)", at + 7010, 2990, stream=9)

    found = summary(steps=step)
    said = titles(found)
    assert (
        "50 of them run for 5 us each, after a wait of 95 us. Most come from aten::add_" in said["gpu_idle"]
    )
    assert "2.0 ms a step, or 20% of the time" in said["exposed_communication"]
    assert "of 1.0 MiB between pageable memory and cuda:0 take 1.0 ms a step" in said["pageable_copy"]
    assert "89% of the GPU's compute time, most of it in ampere_sgemm_128x64_nn" in said["tensor_cores"]
    assert found["devices"][0]["breakdown"]["overlap_ns"] == 4 * 10**6


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["execute_context_1(8)_generation_0(0)"], ""),
        (["execute_32_context_0(sq0sk0)_generation_32(sq32sk55086)", "step[DECODE bs=32]"], ""),
        (["step[EXTEND bs=15]"], ""),
        (["serve batch 7", "step[DECODE bs=1]"], r"^serve batch \d+$"),
    ],
)
def test_an_engines_or_a_users_range_is_one_step(names, pattern, summary, monkeypatch):
    monkeypatch.setenv("OTELPROF_STEP_RANGE", pattern)
    ranges = (
        event("user_annotation", name, at + depth, 900 - 2 * depth)
        for at in (0, 1000)
        for depth, name in enumerate(names)
    )
    (steps,) = summary(mark(0, 0, 2000), *ranges, op("aten::mm", 10, 5))["steps"]
    assert (steps["name"], steps["count"], steps["mean_ns"]) == ("iteration", 2, 900_000)


def test_a_step_that_the_profiler_only_opened_is_not_counted(summary):
    (steps,) = summary(mark(1, 0, 9000), op("aten::mm", 10, 500), mark(2, 9000, 49))["steps"]
    assert (steps["count"], steps["mean_ns"], steps["ops"][0]["self_ns_per_step"]) == (1, 9_000_000, 500_000)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("_ZN3lib15add_norm_kernelIDF16bEEvPT_", "add_norm_kernel"),
        ("_ZN3lib4normIDF16_EEvPT_", "norm"),
        (
            "void at::native::elementwise_kernel<128, 4, at::native::gpu_kernel_impl<"
            "at::native::BinaryFunctor<float, float, float, binary_internal::MulFunctor<float> > >(int)>",
            "elementwise_kernel<MulFunctor>",
        ),
        (
            "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, MeanOps<float> > >(int)",
            "reduce_kernel<MeanOps>",
        ),
    ],
)
def test_short_names_of_kernels(name, short, summary):
    assert summary(mark(0, 0, 100), kernel(name, 10, 50))["steps"][0]["kernels"][0]["name"] == short


def test_false_times_are_mended_and_said(summary, capfd):
    def step(n, at):
        yield kernel("attention", at + 50, 1_600_000 if n == 2 else 100)
        yield from (kernel("gemm", at + 150, 700), op("aten::add", -(10**15), 0))

    found = summary(steps=step)
    assert {each["name"]: each["gpu_ns_per_step"] for each in found["steps"][0]["kernels"]} == {
        "gemm": 700_000,
        "attention": 100_000,
    }
    assert found["dropped"] == {"events (invalid_time)": 5}
    assert "4 of its events have no time" in capfd.readouterr().err


def test_other_vendors_and_older_files(summary):
    ascend = {**event("", "aclnnMatmul", 200, 600, 2, 800, **{"Task Type": "AI_CORE"}), "cat": None}
    assert [(each["name"], each["busy_share"]) for each in summary(mark(0, 0, 1000), ascend)["devices"]] == [
        ("npu:0", 0.6)
    ]
    old = summary(mark(0, 0, 1000), event("Operator", "AddmmBackward", 300, 600, tid=2))
    assert old["steps"][0]["phase_ns_per_step"]["backward"] == 600_000
    legacy = summary({**event("", "mul", 0, 120, pid="CPU functions"), "cat": None})
    assert legacy["steps"][0]["ops"][0]["name"] == "mul"
    assert (
        "cannot read as kernels"
        in summary(op("aten::mm", 0, 9), event("ipu_task", "k", 1, 5, pid=77))["verdict"]
    )
    assert "launches but no kernels" in summary(op("aten::mm", 0, 9), launch(1, 1))["verdict"]


def test_a_cut_gzip_file_gives_what_its_text_would(tmp_path, capfd):
    text = json.dumps({"traceEvents": [op(f"op{number * 7919}", 10 * number, 5) for number in range(2000)]})
    (tmp_path / "cut.json.gz").write_bytes(gzip.compress(text.encode())[:-2000])
    assert len(summary_of(tmp_path / "cut.json.gz")["steps"][0]["ops"]) == 20
    assert "ends early" in capfd.readouterr().err
