import ctypes
import gc
import inspect
import json
import math
import subprocess
import sys
import sysconfig
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from support.jobs import ROOT, eventually, torchrun
from support.models import MODELS, Training, transformer
from support.spans import attributes_of, steps_in
from torch import nn
from torch._C._profiler import _EventType, _TensorMetadata
from torch.nn import functional as F

import otelprof
from otelprof.core import log
from otelprof.ingest.stored import folders
from otelprof.runtime import probe


@pytest.fixture
def deep(record):
    """The one step that a function's work makes."""

    def run(work):
        with record(level="deep") as run, otelprof.step("work"):
            work()
        return run.steps[0]

    return run


def events(step, name):
    return [attributes_of(event.attributes) for event in step.proto.events if event.name == name]


def ids_of(op):
    return op["pytorch.input.tensor_ids"]


def torch_ops(nodes):
    for node in nodes:
        if node.tag == _EventType.TorchOp:
            yield node
            yield from torch_ops(node.children)


@pytest.fixture(params=MODELS)
def side_by_side(request, record, no_garbage_collection):
    """Each op of one step as we see it, as torch.profiler's tree does, and as its flat events do."""
    theirs, ours = request.param(), request.param()
    theirs.run(2)
    theirs.optimizer.zero_grad()
    with torch.profiler.profile(record_shapes=True, profile_memory=True, with_flops=True) as profiler:
        theirs.step()
    ours.run(2)
    ours.optimizer.zero_grad()
    with record(level="deep") as run:
        ours.step()
    results = profiler.profiler.kineto_results
    spans = [span for span in run.steps[0].walk() if span.kind in ("op", "annotation")]
    tree = list(torch_ops(results.experimental_event_tree()))
    flat = {event.correlation_id(): event for event in results.events()}
    assert [span.name for span in spans] == [node.name for node in tree]
    return [(span, node, flat[node.correlation_id]) for span, node in zip(spans, tree, strict=True)]


def test_inputs_equal_those_of_torch_profiler(side_by_side):
    def text(value, field):
        if isinstance(value, _TensorMetadata):
            return str(getattr(value, field))
        if isinstance(value, list) and value and isinstance(value[0], _TensorMetadata):
            return str([getattr(each, field) for each in value])
        return "[]"

    for span, node, event in side_by_side:
        inputs = node.extra_fields.inputs
        assert span.get("pytorch.input.shapes", []) == [text(each, "sizes") for each in inputs], span
        assert span.get("pytorch.input.strides", []) == [text(each, "strides") for each in inputs], span
        assert span.get("pytorch.input.dtypes", []) == event.dtypes(), span
        values = ["" if value is None else str(value) for value in event.concrete_inputs()]
        assert span.get("pytorch.input.values", []) == values, span


@pytest.mark.slow
def test_flops_sequence_numbers_and_bytes_equal_those_of_torch_profiler(side_by_side):
    shifts = set()
    for span, node, event in side_by_side:
        if event.flops():
            assert span["pytorch.flops"] == event.flops(), span
        assert ("pytorch.sequence_number" in span.attributes) == (event.sequence_nr() >= 0), span
        if event.sequence_nr() >= 0:
            shifts.add(span["pytorch.sequence_number"] - event.sequence_nr())
        assert span.get("pytorch.forward_thread_id", 0) == event.fwd_thread_id(), span
        if span.kind == "op":
            sizes = [
                each.extra_fields.alloc_size for each in node.children if each.tag == _EventType.Allocation
            ]
            assert span.get("pytorch.memory.allocated_bytes", 0) == sum(size for size in sizes if size > 0), (
                span
            )
            assert span.get("pytorch.memory.freed_bytes", 0) == -sum(size for size in sizes if size < 0), span
    assert len(shifts) == 1


@pytest.mark.slow
def test_tensor_ids_group_tensors_as_torch_profiler_does(side_by_side):
    # torch.profiler takes all tensors that were once empty for one tensor, as they all had address 0.
    tensors = [
        each
        for _, node, _ in side_by_side
        for each in node.extra_fields.inputs
        if isinstance(each, _TensorMetadata)
    ]
    once_empty = {tensor.id for tensor in tensors if not tensor.storage_data_ptr}
    pairs = {
        (ours, theirs.id)
        for span, node, _ in side_by_side
        for ours, theirs in zip(
            span.get("pytorch.input.tensor_ids", []), node.extra_fields.inputs, strict=True
        )
        if isinstance(theirs, _TensorMetadata) and theirs.id not in once_empty
    }
    assert len(pairs) > 30
    assert len(pairs) == len({ours for ours, _ in pairs}) == len({theirs for _, theirs in pairs})


def test_an_id_survives_views_and_in_place_ops_and_is_never_reused(deep):
    addresses = []

    def work():
        tensor = torch.empty(100)
        tensor.view(10, 10)[3].abs_()
        tensor.resize_(100_000).neg_()
        for make in [lambda: torch.empty(1000), lambda: torch.from_numpy(numpy.empty(1000))] * 20:
            addresses.append(make().exp_().data_ptr())

    step = deep(work)
    born = step.find("aten::empty")[0]["pytorch.memory.tensor_ids"]
    assert born == ids_of(step.find("aten::abs_")[0]) == ids_of(step.find("aten::neg_")[0])
    assert len(set(addresses)) < 40 == len({ids_of(op)[0] for op in step.find("aten::exp_")})


def test_the_peak_and_the_largest_allocations(deep):
    def work():
        kept = torch.ones(1000)
        torch.empty(1750)
        torch.cat([kept, kept, kept])

    step = deep(work)
    assert (step["pytorch.memory.peak_bytes"], step["pytorch.memory.peak_op"]) == (16_000, "aten::cat")
    largest = [
        (e["pytorch.memory.bytes"], e.get("pytorch.op"), "pytorch.tensor_id" in e)
        for e in events(step, "allocation")
    ]
    assert largest[1:] == [(7000, "aten::empty", False), (4000, "aten::ones", True)]


@pytest.mark.parametrize("make", MODELS)
def test_footprints_equal_a_direct_count(make, record):
    training = make()
    parameters = list(training.model.parameters())
    parameters[0].requires_grad_(False)
    training.optimizer = torch.optim.AdamW(parameters[1:])
    with record(level="deep") as run:
        training.run(2)
    state = [tensor for each in training.optimizer.state.values() for tensor in each.values()]
    expected = {
        "parameter": parameters,
        "gradient": [each.grad for each in parameters[1:]],
        "optimizer_state": state,
    }
    for name, tensors in expected.items():
        count = sum(tensor.nbytes for tensor in tensors)
        assert run.steps[1][f"pytorch.memory.{name}_bytes"] == count
        assert run.summary["steps"]["train"]["memory"][f"{name}_bytes"] == count


def test_activations_are_what_the_forward_pass_keeps_alive(deep):
    weight = torch.ones(1000, requires_grad=True)
    step = deep(lambda: weight.exp().neg().exp().sum().backward())
    # Each `exp` keeps its result, and the loss and its gradient are one number each.
    assert step["pytorch.memory.activation_bytes"] == 2 * 4000 + 2 * 4


def test_modules_nest_like_the_model_and_ops_know_their_module_and_line(record):
    training = transformer()
    with record() as run:
        training.run(4)
    step = run.steps[2]
    assert step["otelprof.step.level"] == "deep"
    (module,) = step.find("layers.1.linear1")
    assert (module.kind, module["pytorch.module.class"]) == ("module", "Linear")
    assert module.ancestors() == ["layers.1", "TransformerEncoder", "forward", "train"]
    (op,) = module.find("aten::addmm")
    lines, first = inspect.getsourcelines(Training.loss)
    site = (op["code.file.path"], op["code.function.name"], op["code.line.number"])
    assert site == (inspect.getfile(Training), "loss", first + len(lines) - 1)
    backward = [
        span for span in step.find("AddmmBackward0") if span.proto.links[0].span_id == op.proto.span_id
    ]
    assert [span["pytorch.module.path"] for span in [op, *backward]] == ["layers.1.linear1"] * 2
    assert "module" not in {span.kind for span in run.steps[3].walk()}


def test_an_operator_has_its_own_line(deep):
    def work():
        tensor = torch.ones(2, 2)
        tensor @ tensor
        tensor + tensor

    step, first = deep(work), work.__code__.co_firstlineno
    assert [step.find(f"aten::{op}")[0]["code.line.number"] - first for op in ("ones", "mm", "add")] == [
        1,
        2,
        3,
    ]


def test_links_point_at_spans_that_were_sent(record):
    with record(level="deep", max_spans=60) as run:
        transformer().run(2)
    spans = list(run.steps[1].walk())
    links = {link.span_id for span in spans for link in span.proto.links}
    assert links
    assert links <= {span.proto.span_id for span in spans}


def test_flops_of_convolutions_and_attention_equal_torchs_flop_counter(record):
    from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

    model = nn.Sequential(nn.Conv1d(2, 4, 3, stride=2, padding=1), nn.ConvTranspose1d(4, 2, 3, stride=2))
    batch, query = torch.ones(3, 2, 9), torch.ones(2, 3, 5, 8, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(batch).sum().backward()
    with record(level="deep") as run:
        with otelprof.step("convolution"):
            model(batch).sum().backward()
        with otelprof.step("attention"):
            F.scaled_dot_product_attention(query, query, query).sum().backward()
    assert run.summary["steps"]["convolution"]["counters"]["flops"] == counter.get_total_flops()
    attention = [
        span["pytorch.flops"]
        for span in run.steps[1].walk()
        if "_scaled_dot" in span.name and span.get("pytorch.flops")
    ]
    assert attention == [sdpa_flop_count(*[query.shape] * 3), sdpa_backward_flop_count(*[query.shape] * 4)]


def test_numbers_read_as_python_prints_them(deep):
    numbers = [
        0.0,
        -0.0,
        1e-4,
        -1.2345678901234567e-4,
        9e-5,
        0.1,
        1e5,
        9999999999999998.0,
        1e16,
        1.5e300,
        math.inf,
    ]
    tensor = torch.ones(1, dtype=torch.double)
    step = deep(lambda: [tensor.fill_(number) for number in numbers])
    assert [op["pytorch.input.values"][1] for op in step.find("aten::fill_")] == list(map(str, numbers))


def test_long_lists_are_cut_with_a_mark(deep, monkeypatch):
    tensors = [torch.ones(2, 3)] * 1000
    (op,) = deep(lambda: torch.cat(tensors, 1)).find("aten::cat")
    assert op["pytorch.input.shapes"][0].endswith("[2, 3], ... 936 more]")
    assert (op["pytorch.input.dtypes"], op["pytorch.input.values"]) == (["TensorList", "Scalar"], ["", "1"])
    monkeypatch.setenv("OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT", "12")
    assert deep(lambda: torch.cat(tensors)).find("aten::cat")[0]["pytorch.input.shapes"][0] == "[[2, 3], ..."


def test_no_data_and_no_text_is_exported(record):
    secret = torch.tensor([31415.0])
    with (
        record(level="deep") as run,
        otelprof.step("work"),
        torch.profiler.record_function("range", "hunter2"),
    ):
        (secret * 31415).sum().item()
        torch.ops.aten._assert_async.msg(secret, "hunter2")
        torch.tensor(31415.0) + torch.tensor([31415])
    for span in run.steps[0].walk():
        described = [value for key, value in span.attributes.items() if key.startswith("pytorch.input")]
        assert "31415" not in str(described)
        assert b"hunter2" not in span.proto.SerializeToString()


def test_no_tensor_or_model_lives_longer(record, no_garbage_collection):
    with record(level="deep"):
        training = Training()
        output = weakref.ref(training.step())
        assert output() is None
        model = weakref.ref(training.model)
        del training
        gc.collect()
        assert model() is None


def test_collectives_carry_their_size_and_dtype(job):
    script = job.script("""
        torch.distributed.init_process_group("gloo")
        train(range(3), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)))
        """)
    job.run(*torchrun(), script)
    (reduction,) = job.steps[-1].find("gloo:all_reduce")[-1:]
    described = [reduction[f"pytorch.collective.{key}"] for key in ("elements", "bytes", "dtype")]
    assert (described, reduction["pytorch.async"]) == ([20, 80, "float"], True)


@pytest.mark.slow
def test_collectives_carry_their_group_where_the_backend_reports_it(deep, tmp_path):
    command = probe.command([ROOT / "tests/support/report_collective.cpp"])
    subprocess.run([*command, "-fvisibility=default", "-O0", "-o", tmp_path / "backend.so"], check=True)
    (op,) = deep(ctypes.CDLL(tmp_path / "backend.so").report_collective).find("record_param_comms")
    described = [op[f"pytorch.collective.{key}"] for key in ("bytes", "dtype", "group", "group_size")]
    assert described == [2000, "c10::BFloat16", "tensor_parallel", 8]


OUT_OF_MEMORY = """
    class Greedy(torch.nn.Module):
        def forward(self, x):
            self.cache = torch.ones(1000, 1000)
            return x.repeat(2**56) if len(x.shape) == 1 else x

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), Greedy())
    train([torch.ones(1, 4)] * 5 + [torch.ones(4)], model)
    """


def test_out_of_memory_is_exported_with_its_evidence(job):
    step = job.python(OUT_OF_MEMORY, status=1, OTELPROF_LEVEL="deep").steps[-1]
    assert (step.number, step["error.type"], step["pytorch.memory.requested_bytes"]) == (
        5,
        "RuntimeError",
        2**60,
    )
    assert step["otelprof.step.explanation"] == "out of memory on cpu: aten::repeat in 1 asked for 1.0 EiB"
    largest = events(step, "live_allocation")[0]
    assert [largest[key] for key in ("pytorch.memory.bytes", "pytorch.op", "pytorch.module.path")] == [
        4e6,
        "aten::ones",
        "1",
    ]
    assert job.processes[0]["out_of_memory"] == {"cpu": 1}


def test_out_of_memory_that_is_caught_in_a_shallow_step_still_has_its_size(record):
    training = Training()
    with record(level="steps", keep="auto") as run:
        training.run(5)
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(2**58)
        training.step()
    assert (run.steps[-1].number, run.steps[-1].get("error.type")) == (5, None)
    assert run.steps[-1]["otelprof.step.keep_reason"] == "out_of_memory"
    assert [each for each in run.summary["incidents"] if each["kind"] == "error"] == []
    assert math.log2(events(run.steps[-1], "out_of_memory")[0]["pytorch.memory.bytes"]) == 60


def test_modules_and_lines_need_no_profile_function(record):
    with record(level="deep") as run:
        training = Training()
        sys.setprofile(lambda *_: None)
        try:
            training.run(3)
        finally:
            sys.setprofile(None)
    assert [len(step.find("Sequential")) for step in run.steps] == [1, 1, 1]
    assert all("code.line.number" in op.attributes for step in run.steps for op in step.find("aten::addmm"))


def test_concurrent_requests_have_only_the_models_own_paths(record):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(2, 2)

        def forward(self, x):
            time.sleep(0.002)
            return nn.ReLU()(self.inner(x))

    def serve(delay):
        time.sleep(delay)
        with torch.no_grad():
            for _ in range(10):
                model(torch.ones(2))
            model[1](torch.ones(2))

    model = nn.Sequential(Block(), Block(), Block())
    with record(level="deep") as run, ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, (0, 0.003, 0.005)))
    paths = {f"Sequential.{path}".rstrip(".") for path, _ in model.named_modules()}
    # The module that is made in `forward` is in no model.
    assert {
        path for step in folders.latest(run.folder).first.tables.recorded("infer") for path in step.modules
    } == paths | {"ReLU"}


def test_where_pythons_layout_is_not_as_expected_only_lines_are_missing(record, monkeypatch, capfd):
    monkeypatch.setattr("otelprof._native.Interpreter.own_stack", lambda _: "")
    training = Training()
    with record(level="deep", stall_after="100ms") as run:
        training.run(2)
        eventually(lambda: any(step.get("error.type") == "stalled" for step in steps_in(run.folder)))
    assert "stacks cannot be read" in capfd.readouterr().err
    assert run.steps[1].find("Sequential")[0].find("aten::addmm")[0]["pytorch.input.shapes"]
    assert not any("code.line.number" in span.attributes for step in run.steps for span in step.walk())
    assert "File" not in run.steps[-1].get("code.stacktrace", "")


@pytest.mark.slow
def test_an_unknown_release_of_python_needs_none_of_its_private_headers():
    flags = ["-std=c++20", "-Wall", "-Werror", "-DOTELPROF_UNKNOWN_PYTHON", f"-I{ROOT / 'native'}", "-H"]
    source = [f"-isystem{sysconfig.get_path('include')}", ROOT / "native/python/layout.cpp"]
    built = subprocess.run(
        [*probe.compiler(), *flags, "-fsyntax-only", *source], capture_output=True, text=True
    )
    assert (built.returncode, "pycore" in built.stderr) == (0, False), built.stderr[-2000:]


def test_the_time_of_our_own_python_is_counted(record):
    with record(level="steps") as run, otelprof.step(), log.contained("a hook"):
        until = time.thread_time() + 0.05
        while time.thread_time() < until:
            pass
    assert run.summary["overhead_ns"] >= 50e6


OPTIMIZERS_BETWEEN = """
class Generator(torch.nn.Sequential):
    pass

generator = Generator(torch.nn.Linear(4, 4), torch.nn.Tanh())
critics = [torch.nn.Linear(4, 1) for _ in range({critics})]
own, *others = (Descent(model.parameters()) for model in (generator, *critics))
for _ in range(8):
    made = generator(torch.ones(2, 4))
    for critic, optimizer in zip(critics, others):
        critic(made.detach()).sum().backward()
        optimizer.step()
    critics[0](made).sum().backward()
    own.step()
"""


@pytest.mark.parametrize("critics", [1, 3])
def test_a_backward_op_has_its_forward_ops_module_and_line_though_optimizers_stepped_between(critics, job):
    job.python(OPTIMIZERS_BETWEEN.format(critics=critics), OTELPROF_LEVEL="deep")
    sql = "SELECT op, module, site FROM ops WHERE op IN ('aten::tanh', 'aten::tanh_backward')"
    rows = json.loads(job.run("otelprof", "query", job.out, sql, "--json").stdout)
    assert sum(row["op"] == "aten::tanh_backward" for row in rows) == 8
    ((module, site),) = {(row["module"], row["site"]) for row in rows}
    assert (module, "train.py" in site) == ("Generator.1", True)
