"""Floors and remedies, on made-up ops."""

import msgspec
import pytest
from support.made_up import MS, made_up, of_rows, recorded, step

from otelprof.analysis.detectors import device_waits, loading
from otelprof.analysis.summary import of_run
from otelprof.tables.devices import Device, DeviceMemory, DeviceWaits, HostCost
from otelprof.tables.rows import OpRow, WorkerLine, grouped
from otelprof.tables.run import Run
from otelprof.tables.site import NO_SITE, Site

LINE = Site("/job/model.py", 3, "f")


def row(op, ms, phase="forward", shapes="[]", dtypes="[float]", site=LINE, **fields):
    """The op takes this long on a GPU."""
    known = {
        "caller": op,
        "module": "",
        "library_site": NO_SITE,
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
    }
    times = {"device_ns": int(ms * MS), "charged_device_ns": int(ms * MS)}
    return OpRow(
        "train", 2, "", op, shapes=shapes, dtypes=dtypes, site=site, phase=phase, **known | times | fields
    )


def product(dtype, ms):
    shapes, dtypes = "[[8192, 8192], [8192, 8192]]", f"[{dtype}, {dtype}]"
    return row("aten::mm", ms, shapes=shapes, dtypes=dtypes, flops=2 * 8192**3, bytes=3 * 4 * 8192**2)


def analysed(*rows, **fields):
    steps = [step(number, {"forward": 70, "optimizer": 30}) for number in range(100)]
    deep = [recorded(steps[number], ops) for number, ops in grouped(rows, lambda op: op.number).items()]
    summary = of_run.analyse(Run([of_rows(steps, deep, **{"device_name": "NVIDIA A100-SXM4-80GB"} | fields)]))
    return summary.steps[0].costs, summary.findings


def test_float32_products_on_a_gpu_and_their_floor():
    costs, (found,) = analysed(product("float", 65))
    assert (found.subject, found.site) == ("mixed_precision", LINE)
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
    assert (costs.lines[0].forward_ns, costs.floors[0].time_ns) == (60 * MS, 60 * MS)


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
    gaps = [HostCost("op", "aten::linear", "", NO_SITE, 1, time - busy, 0)]
    device = Device(busy, time, waits=DeviceWaits(recorded, time, busy, 0, gaps, [], [], []))
    found = device_waits.find(made_up({"forward": 100}, devices={"cuda:0": device}))
    assert [each.claimed_ns / 10**10 for each in found] == ([pytest.approx(share)] if share else [])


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
    inputs = {"dtypes": "[c10::Half]", "shapes": "[[8, 64, 56, 56]]", "bytes": 1}
    kernels = {"cudnn::nchwToNhwcKernel": (5, 20 * MS), "conv": (5, 70 * MS)}
    (found,) = analysed(row("aten::convolution", 90, kernels=kernels, **inputs))[1]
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
    model = row("aten::mul", 1, "backward", site=Site("/job/model.py", 9, "g"), backward_node="Mul")
    table = [row("aten::arange", 1), row("aten::sin", 20, bytes=1, flops=1), model]
    assert [each.subject for each in analysed(*table)[1]] == ["precompute"]
    for other in (row("aten::uniform_", 1), row("aten::cos", 1, "backward", backward_node="Sin")):
        assert analysed(*table, other)[1] == []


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
    usual = step(1, {}, worker_lines=[WorkerLine(LINE, NO_SITE, running, 20 - running)])
    assert advice in loading.advice(process, usual, 30, 10)


def test_ops_whose_shapes_differ_from_step_to_step_keep_their_time():
    def of_step(number, length):
        shapes = f"[[{length}, 8192], [8192, 8192]]"
        return msgspec.structs.replace(product("float", 65), number=number, shapes=shapes)

    costs, (found,) = analysed(of_step(1, 8000), of_step(2, 8100), of_step(3, 8192))
    assert sum(floor.time_ns for floor in costs.floors) == pytest.approx(65 * MS)
    assert (found.subject, found.share) == ("mixed_precision", pytest.approx(0.55, abs=0.01))


@pytest.mark.parametrize(("rare_ms", "is_named"), [(500, True), (20, False)])
def test_the_waste_of_a_rare_kind_of_step_counts_by_its_share_of_all(rare_ms, is_named):
    steps = [
        step(number, {"forward": 100}) if number % 10 else step(number, {"forward": rare_ms}, kind=(1,))
        for number in range(100)
    ]
    deep = [recorded(steps[1], [product("c10::Half", 90)]), recorded(steps[10], [product("float", rare_ms)])]
    found = of_run.analyse(Run([of_rows(steps, deep, device_name="NVIDIA A100-SXM4-80GB")])).findings
    titles = [each.title for each in found if each.kind == "waste"]
    assert [title.partition(" multiply")[0] for title in titles] == is_named * [
        "Usual steps of one kind (10 of 100)"
    ]


@pytest.mark.parametrize(("phase", "subjects"), [("forward", ["vectorize"]), ("no_grad", [])])
def test_a_rollout_in_a_training_step_is_not_a_loop_to_vectorize(phase, subjects):
    counts = {"calls": 5000, "outer_calls": 5000, "charged_calls": 5000}
    tiny = row("aten::add", 0, phase, devices="cpu", bytes=5000 * 64, charged_host_ns=8 * MS, **counts)
    steps = [step(number, {phase: 40, "backward": 1}, backward_passes=1) for number in range(100)]
    found = of_run.analyse(Run([of_rows(steps, [recorded(steps[2], [tiny])])])).findings
    assert [each.subject for each in found if each.kind == "waste"] == subjects
