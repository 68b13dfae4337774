"""Zuko fits a neural spline flow to points in five dimensions, given their context."""

import torch
import zuko

from benchmarks.real import stopwatch
from benchmarks.real.switches import sized

torch.manual_seed(0)
flow = zuko.flows.NSF(features=5, context=3, transforms=3, hidden_features=(128, 128))
optimizer = torch.optim.Adam(flow.parameters())
samples = torch.utils.data.TensorDataset(torch.randn(64 * 50, 5), torch.randn(64 * 50, 3))
stopwatch.time_training()
for _ in range(sized(10)):
    for points, context in torch.utils.data.DataLoader(samples, 64, shuffle=True):
        optimizer.zero_grad()
        (-flow(context).log_prob(points).mean()).backward()
        optimizer.step()
