"""e3nn trains an equivariant convolution to predict the energy of one cloud of points."""

import torch
from e3nn import nn, o3
from e3nn.math import soft_one_hot_linspace

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized


class Convolution(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.product = o3.FullyConnectedTensorProduct(FEATURES, HARMONICS, FEATURES, shared_weights=False)
        self.radial = nn.FullyConnectedNet([10, 16, self.product.weight_numel], torch.relu)
        self.energy = o3.Linear(FEATURES, "0e")

    def forward(self, features, harmonics, distances):
        messages = self.product(features[sources], harmonics, self.radial(distances))
        return self.energy(torch.zeros_like(features).index_add(0, targets, messages)).mean()


def geometry():
    offsets = positions[targets] - positions[sources]
    harmonics = o3.spherical_harmonics(HARMONICS, offsets, normalize=True, normalization="component")
    return harmonics, soft_one_hot_linspace(offsets.norm(dim=1), 0, 1, 10, "smooth_finite", cutoff=True)


FEATURES, HARMONICS = o3.Irreps("16x0e + 8x1o"), o3.Irreps.spherical_harmonics(2)
torch.manual_seed(0)
positions, features = torch.randn(200, 3), FEATURES.randn(200, -1)
sources, targets = (torch.cdist(positions, positions) < 1).fill_diagonal_(False).nonzero(as_tuple=True)
model = Convolution()
optimizer = torch.optim.Adam(model.parameters())
kept = geometry() if edit("keep_geometry") else None
stopwatch.time_training()
for _ in range(sized(200)):
    optimizer.zero_grad()
    (model(features, *(kept or geometry())) - 1).square().backward()
    optimizer.step()
