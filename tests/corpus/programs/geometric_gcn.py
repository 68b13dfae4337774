"""A GCN from PyTorch Geometric, trained on the whole of one random graph."""

import torch
import torch_geometric

from corpus.programs import stopwatch

torch_geometric.seed_everything(0)
features, labels = torch.randn(2000, 256), torch.randint(7, (2000,))
edges = torch.randint(2000, (2, 10_000))
model = torch_geometric.nn.GCN(256, 64, num_layers=2, out_channels=7, dropout=0.5)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
stopwatch.time_training()
for _ in range(100):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(features, edges), labels).backward()
    optimizer.step()
