"""otelprof looks at the job's tensors, modules and process groups without changing or endangering them."""

import collections.abc
import gc
import weakref

import pytest
import torch
from torch import nn

import otelprof
from otelprof.hooks import batches


def by_hand(model):
    model(torch.ones(2, 4)).sum().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= parameter.grad
    model.zero_grad()


def with_optimizer(model):
    model(torch.ones(2, 4)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    model.zero_grad()


def serving(model):
    with torch.no_grad():
        model(torch.ones(2, 4))


@pytest.mark.parametrize("use", [by_hand, with_optimizer, serving])
def test_parameters_can_be_swapped_and_a_model_is_freed_at_once(use, record, request):
    torch.__future__.set_swap_module_params_on_conversion(True)
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    with record(level="deep"):
        model = nn.Sequential(nn.Linear(4, 4))
        for _ in range(3):
            use(model)
        assert [weakref.getweakrefcount(parameter) for parameter in model.parameters()] == [0, 0]
        assert model.bfloat16()[0].weight.dtype == torch.bfloat16
        gone = weakref.ref(model), weakref.ref(model[0].weight)
        del model
        # A stock optimizer is in a cycle of its own.
        if use is with_optimizer:
            gc.collect()
        assert [reference() for reference in gone] == [None, None]


def test_passes_through_different_heads_are_one_step_of_a_job_without_an_optimizer(job):
    body = """
        trunk, heads = torch.nn.Linear(4, 4), torch.nn.ModuleList(torch.nn.Linear(4, 1) for _ in range(2))
        for _ in range(8):
            for head in heads:
                head(trunk(torch.ones(2, 4))).sum().backward()
            with torch.no_grad():
                for parameter in (*trunk.parameters(), *heads.parameters()):
                    parameter -= parameter.grad
                    parameter.grad = None
        """
    steps = job.python(body, OTELPROF_KEEP="all").steps
    assert [len(step.find("backward")) for step in steps[-5:]] == [2] * 5


def test_lazy_clones_stay_shared(record):
    model, ids = nn.Embedding(4, 4), torch.zeros(4, 6, dtype=torch.long)
    model.weight, lazy = nn.Parameter(model.weight._lazy_clone()), ids._lazy_clone()
    original = model.weight._lazy_clone()
    with record(level="deep") as run, torch.no_grad():
        for batch in torch.utils.data.DataLoader([0] * 3, collate_fn=lambda _: lazy):
            model(batch)
    assert [torch._C._is_cow_tensor(each) for each in (model.weight, original, lazy)] == [True] * 3
    assert run.dropped == {}


UNREADABLE = {
    "freed": """
        whole = torch.zeros(4, 6, dtype=torch.long)
        batch = whole[2:]
        whole.untyped_storage().resize_(0)
        """,
    "cut short": """
        file.truncate(8 * 4096 * 8)
        batch = torch.from_numpy(numpy.memmap(file, numpy.int64, "r+", shape=(8, 4096)))
        file.truncate(4096)
        """,
    "protected": """
        memory = mmap.mmap(-1, 8 * 4096)
        batch = torch.frombuffer(memory, dtype=torch.long).view(8, 512).zero_()
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(batch.data_ptr()), 8 * 4096, 0) == 0
        """,
    "not loaded": """
        file.truncate(2**23)
        batch = torch.from_numpy(numpy.memmap(file, numpy.int64, "r+", shape=(256, 4096)))
        """,
}


def test_no_batch_is_read_whose_memory_is_not_there(job):
    body = f"""
        import ctypes, mmap, numpy, tempfile, textwrap

        class Shape(torch.nn.Linear):
            def forward(self, ids):
                return ids.shape

        torch.set_grad_enabled(False)
        for name, code in {UNREADABLE!r}.items():
            file = tempfile.TemporaryFile(dir=".")
            exec(textwrap.dedent(code))
            Shape(1, 1)(batch)
            for fetched in torch.utils.data.DataLoader([0], collate_fn=lambda _: batch):
                Shape(1, 1)(fetched)
        pages = ctypes.create_string_buffer(2**23 // mmap.PAGESIZE)
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(batch.data_ptr()), 2**23, pages) == 0
        print(sum(page & 1 for page in pages.raw))
        """
    assert job.python(body, OTELPROF_LEVEL="deep").stdout == "0\n"


def test_a_trainers_batch_is_counted_without_asking_it_for_anything(record):
    class Lazy(collections.abc.Mapping):
        def __init__(self):
            self.data = {"input_ids": torch.ones(3, 5), "image": None}

        def __getitem__(self, key):
            raise AssertionError("it would be loaded now")

        __iter__ = __len__ = __getitem__

    with record() as run, otelprof.step():
        batches.count(Lazy())
    assert run.summary["work"] == {"tokens": 15, "samples": 3}


def test_collectives_of_backends_that_lack_options_or_futures(job):
    body = """
        import torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        groups, one, eight = (None, dist.new_group([0, 1])), torch.ones(2), torch.ones(16)
        for _ in range(2):
            for group in groups:
                dist.all_reduce(one, group=group, async_op=True).wait()
                dist.broadcast(one, 0, group=group)
                dist.barrier(group=group)
                dist.send(one, 1, group=group)
                dist.recv(one, 1, group=group)
            dist.all_gather_into_tensor(eight, one)
            dist.reduce_scatter_tensor(one, eight)
            dist.all_to_all_single(eight, eight.clone())
            train(range(2))
        """
    job.python(body)
    assert [group["launched"] > 3 for group in job.processes[0]["trail"]["groups"]] == [True, True]
