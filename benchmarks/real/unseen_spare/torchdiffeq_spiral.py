"""torchdiffeq fits a neural ODE to pieces of a spiral, with its adaptive solver."""

import torch
from torch import nn
from torchdiffeq import odeint

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized


class Dynamics(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 50), nn.Tanh(), nn.Linear(50, 2))

    def forward(self, _time, state):
        return self.layers(state**3)


torch.manual_seed(0)
times = torch.linspace(0, 25, 1000)
spiral = torch.stack([(2 * times).cos(), (2 * times).sin()], dim=1) * (-times[:, None] / 10).exp()
dynamics = Dynamics()
optimizer = torch.optim.RMSprop(dynamics.parameters(), lr=1e-3)
tolerances = {"rtol": 1e-3, "atol": 1e-4} if edit("looser_tolerance") else {}
stopwatch.time_training()
for _ in range(sized(300)):
    starts = torch.randint(990, (20,))
    pieces = torch.stack([spiral[starts + offset] for offset in range(10)])
    optimizer.zero_grad()
    (odeint(dynamics, pieces[0], times[:10], **tolerances) - pieces).abs().mean().backward()
    optimizer.step()
