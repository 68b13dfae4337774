import torch
from torch import nn


class Workload:
    def __init__(self, name, model, batch):
        self.name = name
        self.model = model
        self.batch = batch
        # The weights must not drift into values, such as denormals, that change the step's time.
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-9)

    def step(self):
        self.optimizer.zero_grad()
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()

    def count_ops(self):
        self.step()
        with torch.profiler.profile() as profiler:
            self.step()
        return len(profiler.events())


def one_layer():
    return Workload("one layer", nn.Linear(4, 4), torch.ones(2, 4))


def launch_bound():
    """Tiny ops, so that any cost for each op shows in full."""
    torch.manual_seed(0)
    layers = (layer for _ in range(16) for layer in (nn.Linear(16, 16), nn.ReLU()))
    return Workload("launch-bound", nn.Sequential(*layers), torch.randn(8, 16))


def transformer(batch=4):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    return Workload("transformer", nn.TransformerEncoder(layer, 2), torch.randn(batch, 64, 128))


def large_transformer():
    return transformer(batch=16)
