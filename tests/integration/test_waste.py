"""Attribution, floors and remedies. Judgement is tested on made-up rows, and the evidence on real jobs."""

import json
import re

import msgspec
import pytest
from click.testing import CliRunner
from support import doubles
from support.jobs import ROOT
from support.made_up import MS, made_up

from otelprof.analysis import claims
from otelprof.analysis.detectors import device_waits, loading, waste
from otelprof.cli import main
from otelprof.export.totals import OpTotal, WorkerLine
from otelprof.ingest.stored import folders
from otelprof.tables.devices import Device, DeviceMemory, DeviceWaits, HostCost
from otelprof.tables.rows import OpRow
from otelprof.tables.run import Run

EVIDENCE = ROOT.parent / "shared/evidence"


def row(op, ms, phase="forward", shapes="[]", dtypes="[float]", site="/job/model.py:3 in f", **fields):
    """It takes this long on a GPU."""
    known = {
        "caller": op,
        "module": "",
        "library_site": "",
        "flops": 0,
        "bytes": 0,
        "devices": "cuda",
        "calls": 1,
    }
    known |= {
        "host_ns": 10_000,
        "charged_host_ns": 10_000,
        "charged_calls": 1,
        "outer_calls": 1,
        "phase_ns": 50 * MS,
    }
    times = {"device_ns": int(ms * MS), "charged_device_ns": int(ms * MS)}
    return OpRow(
        "train", 2, "", op, shapes=shapes, dtypes=dtypes, site=site, phase=phase, **known | times | fields
    )


def product(dtype, ms):
    shapes, dtypes = "[[8192, 8192], [8192, 8192]]", f"[{dtype}, {dtype}]"
    return row("aten::mm", ms, shapes=shapes, dtypes=dtypes, flops=2 * 8192**3, bytes=3 * 4 * 8192**2)


def analysed(*rows, **fields):
    process = made_up({"forward": 70, "optimizer": 30}, **{"device_name": "NVIDIA A100-SXM4-80GB"} | fields)
    costs, process.history_findings = waste.analyse("train", process, rows, [])
    return costs, claims.of_run(Run([process]))


def test_float32_products_on_a_gpu_and_their_floor():
    costs, (found,) = analysed(product("float", 65))
    assert (found.subject, found.site) == ("mixed_precision", "/job/model.py:3 in f")
    assert found.share == pytest.approx(0.55, abs=0.01)
    assert "numerics" in found.advice
    (floor,) = costs.floors
    assert (floor.bound, floor.floor_ns) == ("compute", pytest.approx(2 * 8192**3 / 19.5e12 * 1e9))
    assert sum(costs.parts_ns.values()) == pytest.approx(100 * MS)
    assert analysed(product("c10::BFloat16", 65))[1] == []


def test_the_users_bandwidth_sets_the_floor_of_an_elementwise_op():
    costs, _ = analysed(
        row("aten::add", 10, flops=10**8, bytes=12 * 10**8),
        device_name="",
        peak_bandwidth=6e11,
        peak_flops=1e14,
    )
    assert (costs.floors[0].bound, costs.floors[0].floor_ns) == ("memory", pytest.approx(2 * MS))


def test_attention_in_16_bits_is_not_float32_for_its_statistics():
    attention = row(
        "aten::_scaled_dot_product_cudnn_attention_backward",
        60,
        shapes="[[16, 16, 1024, 64], [16, 16, 1024, 1]]",
        dtypes="[c10::BFloat16, float]",
        flops=312 * 10**10,
        bytes=1,
    )
    costs, found = analysed(attention)
    assert (costs.floors[0].floor_ns, found) == (pytest.approx(10 * MS), [])


def test_steps_without_kernels_do_not_dilute_those_of_a_capture():
    captured = product("c10::Half", 60)
    later = msgspec.structs.replace(captured, number=3, device_ns=0, charged_device_ns=0)
    costs, _ = analysed(captured, later)
    assert (costs.steps, costs.lines[0].forward_ns) == (1, 60 * MS)


def test_launches_that_the_device_hides_do_not_bound_an_op():
    costs, _ = analysed(row("aten::gelu", 1, bytes=10**9, charged_host_ns=5 * MS), product("c10::Half", 60))
    assert {each.op: each.bound for each in costs.floors} == {"aten::gelu": "memory", "aten::mm": "compute"}


@pytest.mark.parametrize(("multiplications", "subjects"), [(6, ["fuse_elementwise"]), (1, [])])
def test_a_chain_of_elementwise_ops_may_repeat_one(multiplications, subjects):
    def passes(op, calls, tensors):
        counts = {"calls": calls, "outer_calls": calls, "charged_calls": calls}
        return row(op, 10 * calls, shapes="[[4096, 4096]]", flops=1, bytes=calls * tensors * 2**26, **counts)

    chain = passes("aten::mul", multiplications, 3), passes("aten::tanh", 1, 2), passes("aten::neg", 1, 2)
    assert [each.subject for each in analysed(*chain)[1]] == subjects


@pytest.mark.parametrize(
    ("recorded", "busy_ms", "share"),
    [(3, 98, None), (3, 60, 0.4), (100, 60, 0.7)],
    ids=["device-bound", "host-bound", "every step is recorded"],
)
def test_what_recording_adds_to_a_few_steps_is_not_the_jobs_idle_time(recorded, busy_ms, share):
    """A usual step takes 100 ms, and a recorded one 200."""
    time, busy = recorded * 200 * MS, recorded * busy_ms * MS
    gaps = [HostCost("op", "aten::linear", "", "", 1, time - busy, 0)]
    device = Device(busy, time, waits=DeviceWaits(recorded, time, busy, 0, gaps, [], [], []))
    found = device_waits.find(made_up({"forward": 100}, devices={"cuda:0": device}))
    assert [each.share for each in found] == ([pytest.approx(share)] if share else [])


def test_two_remedies_do_not_claim_the_same_ops():
    updating = {
        "phase": "optimizer",
        "range": "Optimizer.step#AdamW.step",
        "shapes": "[[4096, 4096]]",
        "bytes": 1,
    }
    _, found = analysed(row("aten::addcdiv_", 30, dtypes="[double]", **updating), product("c10::Half", 70))
    assert {each.subject: round(each.share, 2) for each in found} == {
        "float32": 0.15,
        "fused_optimizer": 0.08,
    }


def test_changes_of_layout_around_convolutions():
    process = made_up({"forward": 100}, device_name="NVIDIA A100-SXM4-80GB")
    usual = process.steps["train"].usual
    usual.sampled, usual.kernels = 2, {"cudnn::nchwToNhwcKernel": OpTotal(10, 0, 40 * MS)}
    convolution = row("aten::convolution", 90, dtypes="[c10::Half]", shapes="[[8, 64, 56, 56]]", bytes=1)
    (found,) = waste.analyse("train", process, [convolution], [])[1]
    assert (found.subject, found.share) == ("channels_last", pytest.approx(0.2))


def test_unused_gradients_save_half_where_others_must_pass_through():
    def shares(unused):
        own = msgspec.structs.replace(product("c10::Half", 60), backward_node="Mm", unused_gradients=unused)
        return {each.subject: round(each.share, 2) for each in analysed(own)[1]}

    assert [shares(each) for each in ("all", "weights", "")] == [{"freeze": 0.6}, {"freeze": 0.3}, {}]


@pytest.mark.parametrize(("peak_gib", "subjects"), [(10, ["no_checkpointing"]), (63.9, [])])
def test_checkpointing_is_questioned_only_where_there_is_room(peak_gib, subjects):
    again = msgspec.structs.replace(product("c10::Half", 25), caller="aten::linear", backward_node="Mm")
    forward = msgspec.structs.replace(again, backward_node="")
    memory = DeviceMemory(0, 0, peak_bytes=int(peak_gib * 2**30), capacity_bytes=80 * 2**30)
    found = analysed(forward, again, device_memory={"cuda:0": memory})[1]
    assert [each.subject for each in found] == subjects


def test_a_table_is_constant_only_without_gradients_or_chance():
    model = row("aten::mul", 1, "backward", site="/job/model.py:9 in g", backward_node="Mul")
    table = [row("aten::arange", 1), row("aten::sin", 20, bytes=1, flops=1), model]
    assert [each.subject for each in analysed(*table)[1]] == ["precompute"]
    for other in (row("aten::uniform_", 1), row("aten::cos", 1, "backward", backward_node="Sin")):
        assert analysed(*table, other)[1] == []


@pytest.mark.parametrize(
    ("optimizers", "unused"),
    [
        ("Descent(model[1].parameters()),", {"0": "all", "2": "weights"}),
        ("Descent(model[1].parameters()), Descent(model[::2].parameters())", {}),
        ("Descent([copy]),", {}),
    ],
    ids=["some", "another optimizer has yet to step", "the optimizer holds copies"],
)
def test_which_gradients_no_optimizer_uses(optimizers, unused, job):
    job.python(
        f"""
        model, copy = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))), torch.ones(1)
        first, *others = {optimizers}
        for _ in range(3):
            model(torch.ones(2, 4)).sum().backward()
            copy.grad = torch.ones(1)
            first.step()
        """
    )
    rows = folders.latest(job.out).first.tables.ops()
    assert {each.module[-1]: each.unused_gradients for each in rows if each.unused_gradients} == unused


def test_a_teacher_is_told_from_a_student_of_its_class_in_each_micro_batch(job):
    job.python(
        """
        teacher, student = (torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(2))
        optimizer = Descent(student.parameters())
        for _ in range(3):
            for _ in range(2):
                (teacher(torch.ones(3, 4)).sum() + student(torch.ones(2, 4)).sum()).backward()
            optimizer.step()
        """
    )
    rows = (each for each in folders.latest(job.out).first.tables.ops() if each.op == "aten::addmm")
    assert {(each.shapes[6:12], each.unused_gradients, each.calls) for each in rows if each.number == 2} == {
        ("[3, 4]", "all", 2),
        ("[2, 4]", "", 2),
    }


def test_zeroed_gradients_count_only_on_a_device():
    zeroing = {"phase": "optimizer", "range": "Optimizer.zero_grad#SGD.zero_grad", "bytes": 1}
    assert [each.subject for each in analysed(row("aten::zero_", 20, **zeroing))[1]] == ["set_to_none"]
    on_host = {"devices": "cpu", "charged_host_ns": 20 * MS}
    assert analysed(row("aten::zero_", 0, **zeroing | on_host))[1] == []


@pytest.mark.parametrize(
    ("running", "cores", "advice"),
    [
        (0, 2, "from 2 to 8. There are cores"),
        (20, 16, "from 2 to 8. There are cores"),
        (20, 4, "they need 8 cores, and there are 3"),
    ],
)
def test_how_many_workers_would_do(running, cores, advice):
    process = made_up({"data": 30, "forward": 10}, loader_workers=2, cores=cores)
    usual = process.steps["train"].usual
    usual.worker_lines = {"/job/data.py:7 in load": WorkerLine("", running, 20 - running)}
    assert advice in loading.advice(process, usual, 30, 10)


@pytest.mark.skipif(not EVIDENCE.is_dir(), reason="the public files are absent")
@pytest.mark.parametrize("name", ["products/qwen-h100.json.gz", "products/vit-mi300.json.gz"])
def test_products_equal_tracelens(name):
    query = """SELECT op, shapes, sum(calls)::BIGINT AS calls,
        (sum(flops) / sum(calls))::BIGINT AS flops_per_call,
        (sum(bytes) / sum(calls))::BIGINT AS bytes_per_call, sum(device_ns)::BIGINT AS device_ns
        FROM ops WHERE op LIKE 'aten::%mm' GROUP BY ALL ORDER BY device_ns DESC"""
    found = json.loads(CliRunner().invoke(main, ["query", str(EVIDENCE / name), query, "--json"]).stdout)
    expected = json.loads((EVIDENCE / "expected.json").read_text())[name]
    assert found == [each | {"device_ns": pytest.approx(each["device_ns"], rel=1e-3)} for each in expected]


def catalogued(job, name, mended):
    body = f"from benchmarks.catalogue import wasteful\nstep = wasteful.{name}({mended})\n"
    job.python(body + "for _ in range(12): step()", PYTHONPATH=ROOT, OTELPROF_RUN_ID=mended)
    return [each for each in job.summary["findings"] if each["kind"] == "waste"]


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("select_in_a_loop", "unbind"),
        ("loop_over_samples", "vectorize"),
        ("causal_attention_by_hand", "fused_attention"),
        ("dense_embedding", "sparse_gradients"),
        ("padded_to_the_maximum", "padding"),
        ("backbone_that_was_not_frozen", "freeze"),
        ("checkpointing_with_room_to_spare", "no_checkpointing"),
        ("server_generates_with_no_cache", "kv_cache"),
    ],
)
@pytest.mark.long
def test_real_waste_is_named_with_its_line_and_not_in_its_twin(name, subject, job):
    found = next(each for each in catalogued(job, name, False) if each["subject"] == subject)
    assert found["site"].startswith("wasteful.py:")
    assert "Best changes" in job.run("otelprof", "summary").stdout
    assert subject not in [each["subject"] for each in catalogued(job, name, True)]


def test_backward_work_is_charged_to_its_forward_line(job):
    catalogued(job, "select_in_a_loop", False)
    costs = job.summary["steps"][0]["costs"]
    assert (costs["lines"][0]["op"], costs["lines"][0]["backward_ns"] > costs["lines"][0]["forward_ns"]) == (
        "aten::select",
        True,
    )
    assert costs["callers"]["aten::fill_"].startswith("SelectBackward0 at wasteful.py:")


def test_padding_is_no_throughput(job):
    for run, length in (("a", 64), ("b", 16)):
        job.python(
            f"""
            import otelprof
            ids = torch.nn.functional.pad(torch.arange(1, 17).repeat(4, 1), (0, {length} - 16))
            batch = {{"input_ids": ids, "attention_mask": ids != 0}}
            loader = torch.utils.data.DataLoader([batch] * 20, None)
            train(((otelprof.count("tokens", ids.numel()), otelprof.count("samples", 4)) for _ in loader))
            """,
            OTELPROF_RUN_ID=run,
        )
    found = json.loads(job.run("otelprof", "compare", "out/a", "out/b", "--json").stdout)
    changes = {each["name"]: each["change"] for each in found["throughput"]}
    assert changes["tokens a second"] == pytest.approx(changes["samples a second"])


@pytest.mark.parametrize(
    ("start", "body", "doing"),
    [("fork", "time.sleep(0.04)", "reading or waiting"), ("spawn", "sum(range(2 * 10**6))", "computing")],
)
def test_the_function_in_a_worker_is_named(start, body, doing, job):
    job.python(
        f"""
        class Samples(torch.utils.data.Dataset):
            def __getitem__(self, index):
                return self.decode()

            def decode(self):
                {body}
                return torch.ones(2, 4)

        if __name__ == "__main__":
            train(torch.utils.data.DataLoader(
                Samples(), None, sampler=range(40), num_workers=1, multiprocessing_context="{start}"))
        """
    )
    (found,) = (each for each in job.summary["findings"] if each["kind"] == "input_bound")
    assert re.search(
        rf"workers spend \d+% of their time {doing} at train.py:\d+ in (Samples\.)?decode", found["title"]
    )
    assert len(job.processes) == 1


def test_compile_names_the_break_the_guard_and_the_limit(job):
    job.python(
        """
        torch._dynamo.config.recompile_limit = 4
        layer = torch.nn.Linear(4, 4)

        @torch.compile(backend="eager")
        def loss(x, tag):
            if layer(x).sum().item() > 1e9:
                x = 2 * x
            return layer(x).sum() * len(tag + "x")

        optimizer = Descent(layer.parameters())
        for step in range(30):
            loss(torch.ones(4), "x" * (step // 5)).backward()
            optimizer.step()
        """
    )
    found = {each["subject"]: each for each in job.summary["findings"] if each["kind"] == "compile"}
    assert re.search(
        r"recompiled train.py in loss \d times.*tag ==.*At step (15|20) it hit",
        found["recompile_limit"]["title"],
    )
    assert "Python value" in found["recompile_limit"]["advice"]
    assert "item()" in found["graph_break"]["title"]
    assert "eager from" in job.run("otelprof", "summary").stdout


def test_a_gpu_job_gets_remedies_with_no_kernels_recorded(job):
    job.python(
        """
        import gpu
        from loops import sized
        gpu.set_times(20, 2000)
        step = sized.trainer(sized.transformer, "cuda", width=512)
        for _ in range(12):
            step(32).item()
        """,
        **doubles.variables(),
    )
    summary = job.summary
    assert summary["steps"][0]["costs"]["timed_by"] == "shapes"
    assert "mixed_precision" in [each["subject"] for each in summary["findings"]], msgspec.json.encode(
        summary["findings"]
    )
