"""The recorded facts on which remedies check their preconditions."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import otelprof
from otelprof.core import set_up
from otelprof.ingest.stored import folders


def ops_of(record, work):
    """By op, the rows of the last of some steps."""
    with record(level="deep") as run:
        for _ in range(2):
            with otelprof.step("work"):
                work()
    rows = folders.latest(run.folder).first.tables.ops()
    return {row.op: row for row in rows if row.number == 1 and row.outer_calls}


def test_a_recurrence_has_a_round_for_each_turn_and_independent_turns_have_one(record):
    rows = torch.ones(10, 4)

    def work():
        state, written = torch.zeros(4), torch.zeros(11, 4)
        for turn in range(10):
            state = torch.tanh(state + torch.cos(rows[turn]))
            written[turn + 1] = torch.sin(written[turn])

    ops = ops_of(record, work)
    assert [ops[f"aten::{op}"].rounds for op in ("cos", "tanh", "sin")] == [1, 10, 10]


def test_a_tensor_is_constant_only_if_no_input_and_no_chance_went_into_it(record):
    batch = torch.ones(4)

    def work():
        torch.cos(2 * torch.arange(4.0))
        torch.sin(torch.arange(4.0) + batch)
        torch.tanh(torch.empty(4).uniform_())
        torch.exp(torch.zeros(4).add_(batch))

    ops = ops_of(record, work)
    assert [ops[f"aten::{op}"].constant_calls for op in ("cos", "sin", "tanh", "exp")] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("padding_idx", "ignore_index", "last_label", "share"),
    [
        (7, -100, 1, 0.5),
        (None, 7, 1, 0.5),
        (None, -100, -100, 0.5),
        (None, -100, 1, None),
        (3, -100, 1, None),
    ],
    ids=["the embedding's pad id", "the loss's", "ignored labels", "a value that only repeats", "another id"],
)
def test_padding_needs_a_known_id_or_an_ignored_label(padding_idx, ignore_index, last_label, share, record):
    model = nn.Sequential(nn.Embedding(9, 9, padding_idx=padding_idx))
    sample = torch.tensor([1, 2, 7, 7]), torch.tensor([2, 3, last_label, last_label])
    optimizer = torch.optim.SGD(model.parameters())
    with record(level="deep") as run:
        for ids, labels in DataLoader([sample] * 12, batch_size=2):
            F.cross_entropy(model(ids).flatten(0, 1), labels.flatten(), ignore_index=ignore_index).backward()
            optimizer.step()
    assert otelprof.load(run.folder).summary["steps"][0]["padding_share"] == share


def test_torchs_setting_for_tf32_is_read():
    assert set_up.ops_in_tf32() == ("conv",)
    torch.set_float32_matmul_precision("high")
    try:
        assert set_up.ops_in_tf32() == ("matmul", "conv")
    finally:
        torch.set_float32_matmul_precision("highest")
