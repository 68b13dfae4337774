"""neuraloperator trains a Fourier neural operator on fields of 32 by 32 points, with its own AdamW."""

import torch
from neuralop import H1Loss
from neuralop.models import FNO
from neuralop.training import AdamW

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
model = FNO(n_modes=(16, 16), in_channels=1, out_channels=1, hidden_channels=32)
optimizer = (torch.optim.AdamW if edit("torch_optimizer") else AdamW)(model.parameters(), lr=8e-3)
criterion, count = H1Loss(d=2), 8 * sized(60)
fields = torch.utils.data.TensorDataset(torch.randn(count, 1, 32, 32), torch.randn(count, 1, 32, 32))
stopwatch.time_training()
for permeability, pressure in torch.utils.data.DataLoader(fields, 8, shuffle=True):
    optimizer.zero_grad()
    criterion(model(permeability), pressure).backward()
    optimizer.step()
