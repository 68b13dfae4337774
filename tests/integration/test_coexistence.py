"""Level `deep` changes nothing for the rest of torch, or for other profilers."""

import cProfile
import pstats
import sys

import pytest
import torch
from support.models import Training
from torch import nn
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import otelprof

pytestmark = pytest.mark.slow


def compiled(model):
    dynamic = torch.compile(model, backend="aot_eager", dynamic=True, fullgraph=True)
    return torch.cat([dynamic(torch.ones(rows, 8)) for rows in (2, 3, 4)])


def exported(model):
    program = torch.export.export(model, (torch.ones(4, 8),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    return program.module()(torch.ones(7, 8))


def checkpointed(model):
    checkpoint(model, torch.ones(4, 8), use_reentrant=False).sum().backward()
    return model[0].weight.grad


def nested(layout):
    def run(model):
        rows = torch.nested.nested_tensor([torch.ones(2, 8), torch.ones(3, 8)], layout=layout)
        return torch.cat(model(rows).unbind())

    return run


def sparse_gradients(model):
    table = nn.Embedding(5, 8, sparse=True)
    model(table(torch.tensor([1]))).sum().backward()
    torch.optim.SparseAdam(table.parameters()).step()
    return table.weight


class Logged(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.calls += 1
        return super().__torch_function__(function, types, args, kwargs)


def function_subclass(model):
    Logged.calls = 0
    model(torch.ones(4, 8).as_subclass(Logged))
    return torch.tensor(Logged.calls)


USES = {
    "compile": compiled,
    "export": exported,
    "script": lambda model: torch.jit.script(model)(torch.ones(4, 8)),
    "trace": lambda model: torch.jit.trace(model, torch.ones(4, 8))(torch.ones(5, 8)),
    "vmap": lambda model: torch.vmap(torch.func.grad(lambda x: model(x).sum()))(torch.ones(3, 8)),
    "functionalize": lambda model: torch.func.functionalize(model)(torch.ones(3, 8)),
    "checkpoint": checkpointed,
    "autocast": lambda model: torch.autocast("cpu")(model.forward)(torch.ones(4, 8)),
    "inference": lambda model: torch.inference_mode()(model.forward)(torch.ones(4, 8)),
    "coo": lambda model: torch.eye(16).to_sparse() @ model[0].weight,
    "csr": lambda model: torch.eye(16).to_sparse_csr() @ model[0].weight,
    "sparse gradients": sparse_gradients,
    "nested": nested(torch.strided),
    "jagged": nested(torch.jagged),
    "meta": lambda model: torch.tensor(model.to("meta")(torch.ones(4, 8, device="meta")).shape),
    "quantized": lambda _: torch.quantize_per_tensor(torch.rand(4), 0.1, 0, torch.quint8).relu().dequantize(),
    "dispatch subclass": lambda model: model(TwoTensor(torch.ones(4, 8), torch.zeros(4, 8))).b,
    "function subclass": function_subclass,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_results_graphs_and_warnings_are_the_same(use, record, recwarn):
    def outcome():
        torch._dynamo.reset()
        counters.clear()
        recwarn.clear()
        result = use(Training().model).tolist()
        graphs = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
        return result, graphs, sorted(str(each.message) for each in recwarn)

    # Some warnings come only once.
    outcome()
    without = outcome()
    with record(level="deep") as run, otelprof.step("use"):
        assert outcome() == without
    assert any(span.get("pytorch.input.shapes") for span in run.steps[0].walk())
    assert run.dropped == {}


def kineto(work):
    with torch.profiler.profile(profile_memory=True, with_stack=True, record_shapes=True) as profiler:
        work()
    events = profiler.events()
    ops = [(e.name, e.input_shapes, e.self_cpu_memory_usage) for e in events if e.name.startswith("aten::")]
    tree = profiler.profiler.kineto_results.experimental_event_tree()

    def names(nodes):
        return [name for node in nodes for name in (node.name, *names(node.children))]

    return ops, sum(name.startswith("nn.Module: Linear") for name in names(tree))


def legacy(work):
    with torch.autograd.profiler_legacy.profile(profile_memory=True) as profiler:
        work()
    return [(event.name, event.self_cpu_memory_usage) for event in profiler.function_events]


def itt(work):
    with torch.autograd.profiler.emit_itt(record_shapes=True):
        work()
        return torch._C._autograd._profiler_type()


def c_profile(work):
    with cProfile.Profile() as profiler:
        work()
    return {place: stats[0] for place, stats in pstats.Stats(profiler).stats.items() if place[2] == "forward"}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.usefixtures("no_garbage_collection")
@pytest.mark.parametrize("profile", [kineto, legacy, itt, c_profile])
def test_other_profilers_work_before_during_and_after(profile, record):
    training = Training()

    def theirs():
        training.step()
        training.optimizer.zero_grad()
        return profile(lambda: training.run(2))

    before = theirs()
    with record(level="deep") as run:
        during = theirs()
        training.run(2)
    assert before
    assert before == during == theirs()
    assert [len(step.find("aten::addmm")) for step in run.steps] == [2] * 5
    assert run.steps[-1].find("aten::addmm")[0]["pytorch.module.path"] == "0"


@pytest.mark.usefixtures("no_garbage_collection")
def test_torch_profiler_sees_the_allocations_that_we_make_in_torchs_place(record):
    def reported():
        with torch.profiler.profile(profile_memory=True) as profiler:
            torch.empty(1000)
            with pytest.raises(RuntimeError, match="allocate"):
                torch.empty(2**58)
        events = profiler.profiler.kineto_results.events()
        return [(event.name(), event.nbytes()) for event in events if event.name().startswith("[")]

    without = reported()
    with record(level="steps"):
        assert reported() == without
    assert [name for name, _ in without] == ["[memory]", "[memory]", "[OutOfMemory]"]


def test_a_profile_function_that_is_already_set_stays(record):
    def theirs(*event):
        pass

    sys.setprofile(theirs)
    try:
        with record(level="deep") as run:
            Training().run(2)
        assert sys.getprofile() is theirs
    finally:
        sys.setprofile(None)
    assert run.steps[1].find("aten::addmm")[0]["pytorch.input.shapes"]
