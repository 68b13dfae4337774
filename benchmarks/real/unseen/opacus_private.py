"""Opacus trains a text classifier with differential privacy, from a gradient for each sample."""

import opacus
import torch
from torch import nn

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5000, 16)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, tokens):
        return self.head(self.words(tokens).mean(1))


torch.manual_seed(0)
reviews = torch.utils.data.TensorDataset(torch.randint(5000, (1280, 128)), torch.randint(2, (1280,)))
model, criterion = Classifier(), nn.CrossEntropyLoss()
private = opacus.PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.Adam(model.parameters()),
    criterion=criterion,
    data_loader=torch.utils.data.DataLoader(reviews, 64),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
    grad_sample_mode="ghost" if edit("ghost_clipping") else "hooks",
)
if edit("ghost_clipping"):
    model, optimizer, criterion, loader = private
else:
    model, optimizer, loader = private
end_step = stopwatch.time_steps("train")
for _ in range(sized(14)):
    for tokens, labels in loader:
        optimizer.zero_grad()
        criterion(model(tokens), labels).backward()
        optimizer.step()
        end_step()
