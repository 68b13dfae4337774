"""The samples and tokens that are counted in loops which use no trainer."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

SAMPLES = [torch.ones(3)] * 10


@pytest.mark.parametrize(
    ("options", "samples"),
    [
        pytest.param({"batch_size": 4}, 10, id="a short last batch"),
        pytest.param({"batch_sampler": [[0, 1, 2], [3]]}, 4, id="batches of no set size"),
        pytest.param({"batch_size": 5, "collate_fn": lambda rows: torch.stack(rows, 1)}, 10, id="time first"),
        pytest.param({"batch_size": 5, "collate_fn": lambda rows: ["text"] * len(rows)}, 10, id="no tensor"),
    ],
)
def test_a_loop_over_a_loader_counts_its_samples(options, samples, record):
    with record() as run:
        model = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in DataLoader(SAMPLES, **options):
            model(SAMPLES[0]).sum().backward()
            optimizer.step()
    assert run.summary["work"] == {"samples": samples}


@pytest.mark.parametrize("has_cache", [True, False])
def test_a_hand_written_loop_counts_its_tokens(has_cache, record):
    model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 20)).eval()
    with record(level="steps") as run, torch.no_grad():
        ids = torch.zeros(2, 5, dtype=torch.long)
        for _ in range(8):
            chosen = model(ids)[:, -1:].argmax(-1)
            ids = chosen if has_cache else torch.cat([ids, chosen], 1)
    assert run.summary["work"] == {"input_tokens": 10, "output_tokens": 16}
