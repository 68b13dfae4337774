"""What `otelprof import` makes of a trace's events."""

import json
import re
import time

import pytest
from support.jobs import BIN
from support.receivers import Reply
from support.traces import BASE, document, event, kernel, launch, mark, op

ELEMENTWISE = "void at::native::(anonymous namespace)::vectorized_kernel<4, at::Add<float> >(int, float*)"


def test_work_hangs_under_its_launch_in_the_step_that_launched_it(imported):
    run = imported(
        document(
            mark(5, 0, 100),
            mark(6, 100, 100),
            op("aten::add", 10, 20),
            launch(12, 1),
            kernel(
                ELEMENTWISE,
                150,
                10,
                1,
                grid=[2, 1, 1],
                block=[128, 1, 1],
                **{"registers per thread": 32, "shared memory": 0},
            ),
            op("aten::copy_", 110, 20),
            launch(112, 2, "cudaMemcpyAsync"),
            kernel("Memcpy HtoD (Pinned -> Device)", 161, 4, 2, category="gpu_memcpy", bytes=64),
        )
    )
    work = run.one("vectorized_kernel")
    assert work in list(run.steps[0].walk())
    assert work.ancestors() == ["cudaLaunchKernel", "aten::add", "train"]
    assert {key.removeprefix("pytorch.gpu."): v for key, v in work.attributes.items() if "gpu" in key} == {
        "kernel_name": ELEMENTWISE,
        "device": 0,
        "stream": 7,
        "grid": [2, 1, 1],
        "block": [128, 1, 1],
        "registers_per_thread": 32,
        "shared_memory_bytes": 0,
    }
    copy = run.one("Memcpy HtoD (Pinned -> Device)")
    assert (copy.kind, copy["pytorch.gpu.bytes"], run.one("aten::copy_")["pytorch.gpu.time_ns"]) == (
        "memcpy",
        64,
        4000,
    )
    assert [step.number for step in run.steps] == [5, 6]
    totals = run.processes[0]["steps"]["train"]
    assert totals["kernels"] == {"vectorized_kernel": {"calls": 1, "self_ns": 0, "gpu_ns": 10_000}}
    assert totals["ops"]["aten::add"]["gpu_ns"] == 10_000


def test_a_graph_fans_out_and_work_with_no_launch_says_so(imported):
    run = imported(
        document(
            mark(0, 0, 100),
            launch(10, 1, "cudaGraphLaunch"),
            *(kernel(f"node{n}", 20 + n, 1, 1) for n in range(3)),
            op("aten::mm", 30, 5, external=8),
            kernel("by_id", 40, 1, 2, **{"External id": 8}),
            kernel("id_is_correlation", 50, 1, 8, **{"External id": 8}),
            kernel("from_before", -5, 1, 3),
        )
    )
    assert [span.name for span in run.one("cudaGraphLaunch").children] == ["node0", "node1", "node2"]
    assert run.one("by_id").parent.name == "aten::mm"
    assert {span.name for span in run.spans if span.get("otelprof.launch_unknown")} == {
        "id_is_correlation",
        "from_before",
    }
    assert len(run.steps) == 1


def test_busy_time_is_a_union_and_only_exposed_collectives_are_waiting(imported):
    run = imported(
        document(
            mark(0, 0, 1000),
            mark(1, 1000, 1000),
            *(launch(10 * n, n) for n in (1, 2, 3)),
            launch(1010, 4),
            kernel("a", 100, 200, 1),
            kernel("ncclDevKernel_AllReduce(args)", 200, 400, 2, stream=8),
            kernel("long", 900, 300, 3, stream=9),
            kernel("overlaps_the_last_step", 1100, 200, 4),
        )
    )
    (process,) = run.processes
    device = process["devices"]["cuda:0"]
    assert (device["busy_ns"], device["observed_ns"]) == (900_000, 2_000_000)
    assert [step["pytorch.gpu.busy_ns"] for step in run.steps] == [800_000, 200_000]
    assert run.one("ncclDevKernel_AllReduce")["pytorch.gpu.collective"]
    phases = process["steps"]["train"]["phases_ns"]
    assert (phases["collective"], sum(phases.values())) == (300_000, 2_000_000)


@pytest.mark.parametrize(
    ("whole", "short"),
    [
        ("ampere_sgemm_32x32_nn", "ampere_sgemm_32x32_nn"),
        (
            "void cutlass::Kernel2<cutlass_80_gemm_align4>(cutlass_80_gemm_align4::Params)",
            "cutlass_80_gemm_align4",
        ),
        ("std::enable_if<!(false), void>::type internal::gemvx::kernel<int, 5>(Params)", "kernel"),
        ("_ZN2at6native4fillIfEEvPT_", "fill"),
        ("(odd)", "(odd)"),
    ],
)
def test_short_kernel_names(whole, short, imported):
    assert imported(document(kernel(whole, 0, 1))).one(short)["pytorch.gpu.kernel_name"] == whole


def test_folding_keeps_the_costly_kernels_and_the_metrics(imported):
    events = [mark(0, 0, 100_000)]
    for n in range(1, 200):
        events += [
            op("aten::mul", 500 * n, 400),
            launch(500 * n + 1, n),
            kernel(f"k{n}", 500 * n + 9, n / 100, n),
        ]
    whole, folded = imported(document(*events)), imported(document(*events), "--max-spans", "40")
    assert {"k199", "k198", "k197"} <= {span.name for span in folded.spans}
    assert len(folded.spans) == 40
    assert sum(1 + span.get("otelprof.folded.spans", 0) for span in folded.spans) == len(whole.spans)
    assert folded.processes[0]["steps"] == whole.processes[0]["steps"]


def test_every_metadata_key_keeps_its_type(imported):
    metadata = {
        "Input Dims": [[8, 16], [[2], [3]], []],
        "Input type": ["float", "TensorList", "Scalar"],
        "Concrete Inputs": ["", "", "0.5"],
        "Sequence number": 0,
        "Fwd thread id": 0,
        "Backend": "xnn",
        "est. achieved occupancy %": 0,
        "bandwidth (GB/s)": 7.5,
        "camelCase": True,
        "camel case": "again",
        "grid": "grid(100,)",
        "sizes": [1, 2],
        "mixed numbers": [1, 2.5],
        "flags": [True, False],
        "nested": {"a": [1, "b"]},
        "huge": 2**64 - 1,
        "nothing": None,
        "größe": "",
    }
    found = imported(document(event("cpu_op", "aten::x", 0, 1, **metadata))).one("aten::x").attributes
    expected = {
        "pytorch.input.shapes": ["[8, 16]", "[[2], [3]]", "[]"],
        "pytorch.input.dtypes": ["float", "TensorList", "Scalar"],
        "pytorch.input.values": ["", "", "0.5"],
        "pytorch.sequence_number": 0,
        "pytorch.forward_thread_id": 0,
        "pytorch.backend": "xnn",
        "kineto.est_achieved_occupancy": 0,
        "kineto.bandwidth_gb_s": 7.5,
        "kineto.camel_case": True,
        "kineto.camel_case_2": "again",
        "kineto.grid": "grid(100,)",
        "kineto.sizes": [1, 2],
        "kineto.mixed_numbers": [1.0, 2.5],
        "kineto.flags": [True, False],
        "kineto.nested": '{"a": [1, "b"]}',
        "kineto.huge": "18446744073709551615",
        "kineto.größe": "",
    }
    assert {key: repr(v) for key, v in found.items() if key.startswith(("pytorch", "kineto"))} == {
        key: repr(value) for key, value in expected.items()
    }


def test_unknown_categories_and_phases_become_other(imported):
    run = imported(
        document(
            mark(0, 0, 100),
            op("aten::mm", 10, 20),
            event("brand_new", "on the host", 12, 2),
            event("brand_new", "on a device", 12, 2, pid=3, counter=9),
            {"ph": "i", "cat": "note", "name": "instant", "pid": 10, "tid": 10, "ts": 15},
            {"ph": "B", "cat": "pairs", "name": "paired", "pid": 10, "tid": 10, "ts": 40},
            {"ph": "E", "pid": 10, "tid": 10, "ts": 47},
        )
    )
    assert {
        s.name: (s["kineto.category"], s.parent.name, s.duration) for s in run.spans if s.kind == "other"
    } == {
        "on the host": ("brand_new", "aten::mm", 2000),
        "on a device": ("brand_new", "train", 2000),
        "instant": ("note", "aten::mm", 0),
        "paired": ("pairs", "train", 7000),
    }


def test_a_backward_thread_hangs_under_its_phase_and_links_to_the_forward_op(imported):
    numbered = {"Sequence number": 4, "Fwd thread id": 1}
    run = imported(
        document(
            mark(0, 0, 100),
            op("aten::mm", 10, 10, **{"Sequence number": 4, "Fwd thread id": 0}),
            op("autograd::engine::evaluate_function: MmBackward0", 30, 30, tid=11, **numbered),
            op("MmBackward0", 31, 20, tid=11, **numbered),
            event("user_annotation", "Optimizer.step#SGD.step", 70, 20),
        )
    )
    node = run.one("MmBackward0")
    assert node.ancestors()[1:] == ["backward", "train"]
    assert [link.span_id for link in node.proto.links] == [run.one("aten::mm").proto.span_id]
    phases = {phase: ns for phase, ns in run.processes[0]["steps"]["train"]["phases_ns"].items() if ns}
    assert phases == {"forward": 30_000, "backward": 30_000, "optimizer": 20_000, "other": 20_000}


@pytest.mark.slow
def test_with_no_marks_traces_are_bounded_and_nothing_is_cut(imported):
    ops = [op(name, 10 * n + inner, 8 - 2 * inner) for n in range(12_001) for inner, name in enumerate("ab")]
    run = imported(
        document(
            op("first", -10, 1), event("user_annotation", "all", -5, 10**7), *ops, op("late", 5 * 10**6, 1)
        )
    )
    assert [(step.name, step.number) for step in run.steps] == [("window", n) for n in range(4)]
    assert max(len(list(step.walk())) for step in run.steps) <= 10_002
    assert [span.parent.name for span in run.spans if span.name == "b"] == ["a"] * 12_001
    assert run.one("all").duration == 10**10


def test_a_gpu_only_file_gives_windows(imported):
    run = imported(document(*(kernel("k", 600_000 * n, 100) for n in range(4))))
    assert [len(step.find("k")) for step in run.steps] == [2, 2]
    assert run.processes[0]["devices"]["cuda:0"]["busy_ns"] == 400_000


def test_an_idle_server_is_observed_between_its_requests(imported):
    requests = [
        (launch(2 * 10**6 * n, n, "cudaGraphLaunch"), kernel("k", 2 * 10**6 * n + 5, 10**5, n))
        for n in range(1, 4)
    ]
    run = imported(document(*(each for request in requests for each in request)))
    assert [step.duration for step in run.steps] == [100_005_000] * 3
    device = run.processes[0]["devices"]["cuda:0"]
    assert (device["busy_ns"], device["observed_ns"]) == (3 * 10**8, 4_100_005_000)


def test_a_call_that_spans_steps_is_the_site_of_ops_in_each(imported):
    run = imported(
        document(
            event("python_function", "train.py(9): main", 0, 300),
            mark(0, 1, 99),
            mark(1, 100, 100),
            op("aten::mm", 150, 5),
        )
    )
    assert (run.one("aten::mm")["code.file.path"], run.one("aten::mm")["code.line.number"]) == ("train.py", 9)


def test_a_costly_kernel_that_comes_late_is_named(imported):
    run = imported(document(*(kernel(f"warm{n}", n, 1) for n in range(100)), kernel("late", 5 * 10**6, 900)))
    assert re.search(r"us +late", run.screen), run.screen


def test_shifting_puts_no_file_far_into_the_future(tmp_path, imported):
    for n in range(9):
        (tmp_path / f"{n}.json").write_text(document(mark(n, 6 * 10**6 * n, 10)))
    assert imported.paths("--shift-to-now", tmp_path).steps[-1].end < time.time_ns() + 10**10


def test_allocations_and_a_failed_one(imported):
    def memory(name, start, size, address, total):
        figures = {
            "Device Type": 1,
            "Device Id": 2,
            "Bytes": size,
            "Addr": address,
            "Total Allocated": total,
            "Total Reserved": 900,
        }
        return {**event("cpu_instant_event", name, start, 0, **figures), "ph": "i"}

    run = imported(
        document(
            mark(0, 0, 100),
            op("aten::mm", 10, 10),
            memory("[memory]", 12, 100, 1, 600),
            memory("[memory]", 13, -40, 2, 560),
            op("aten::empty", 30, 10),
            memory("[OutOfMemory]", 31, 5000, 0, 560),
        )
    )
    mm, (step,), (process,) = run.one("aten::mm"), run.steps, run.processes
    assert (mm["pytorch.memory.allocated_bytes"], mm["pytorch.memory.freed_bytes"]) == (100, 40)
    assert step["otelprof.step.explanation"] == "out of memory on cuda:2: aten::empty asked for 4.9 KiB"
    assert process["out_of_memory"] == {"cuda:2": 1}
    assert process["device_memory"]["cuda:2"] == {
        "allocated_bytes": 560,
        "reserved_bytes": 900,
        "peak_bytes": 600,
        "capacity_bytes": 0,
    }


def write_ranks(folder):
    for rank in range(2):
        for cycle in range(2):
            events = mark(cycle, 1000 * cycle + rank, 500), op("aten::mm", 1000 * cycle + 5, 9)
            text = document(*events, distributedInfo={"rank": rank, "world_size": 2}, host_name=f"node{rank}")
            (folder / f"{rank}.{cycle}.pt.trace.json").write_text(text)


def test_ranks_are_shifted_together_and_each_has_one_summary(tmp_path, imported):
    write_ranks(tmp_path)
    before = time.time_ns()
    run = imported.paths("--shift-to-now", "--run-id", "old", tmp_path)
    assert [step.start - run.steps[0].start for step in run.steps] == [0, 1000, 1_000_000, 1_001_000]
    assert before <= run.steps[0].end <= time.time_ns()
    assert [(p["run_id"], p["rank"], p["host"], p["steps"]["train"]["steps"]) for p in run.processes] == [
        ("old", 0, "node0", 2),
        ("old", 1, "node1", 2),
    ]


def test_it_needs_no_torch_and_shows_names_as_text(job):
    (job.folder / "torch.py").write_text("raise SystemExit('torch was imported')")
    (job.folder / "t.json").write_text(document(mark(0, 0, 10), op("[red]\x1b[2Jop", 1, 5)))
    job.run(BIN / "otelprof", "import", "t.json", PYTHONPATH=job.folder, OTELPROF=None)
    assert r"[red]\x1b[2Jop" in job.stdout
    assert job.steps[0].start == BASE
    assert (
        json.loads(job.run(BIN / "otelprof", "summary", "--json", OTELPROF=None).stdout)["steps"][0]["count"]
        == 1
    )


@pytest.mark.slow
def test_it_waits_for_a_busy_collector_with_more_than_a_queue_of_spans(imported, http_receiver):
    http_receiver.replies.extend([Reply(503), Reply(429, retry_after=1)])
    steps = [[mark(n, 100 * n, 100), op("aten::mm", 100 * n + 1, 9, note="x" * 2**20)] for n in range(24)]
    run = imported(document(*(each for step in steps for each in step)))
    assert (run.status, len(http_receiver.steps), run.processes[0]["dropped"]) == (0, 24, [])


@pytest.mark.parametrize(("reply", "said"), [(Reply(503), "gave up"), (Reply(400), "cannot export")])
def test_it_fails_if_spans_do_not_arrive(reply, said, imported, http_receiver):
    http_receiver.usual = reply
    run = imported(document(mark(0, 0, 10)), "--wait", "0.3")
    assert (run.status, said in run.said) == (1, True)


def test_metrics_are_pushed_if_asked(imported, http_receiver, monkeypatch):
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "otlp")
    imported(document(mark(0, 0, 10), kernel("gemm", 1, 5)))
    metrics = {m.name: m for m in http_receiver.metrics[-1].resource_metrics[0].scope_metrics[0].metrics}
    assert metrics["otelprof_sampled_kernel_seconds_total"].sum.data_points[0].as_double == 5e-6
    assert metrics["otelprof_gpu_busy_seconds_total"].sum.data_points[0].as_double == 5e-6
