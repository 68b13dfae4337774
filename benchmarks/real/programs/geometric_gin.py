"""A GIN from PyTorch Geometric classifies small graphs, which its loader joins into batches."""

import torch
import torch_geometric
from torch_geometric.datasets import FakeDataset
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, global_add_pool

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

torch_geometric.seed_everything(0)
graphs = FakeDataset(640, avg_num_nodes=20, avg_degree=3, num_channels=7, num_classes=2, task="graph")
loader = DataLoader(graphs, 64, shuffle=True)
encoder, head = GIN(7, 32, num_layers=4, norm="batch_norm"), torch.nn.Linear(32, 2)
optimizer = torch.optim.Adam([*encoder.parameters(), *head.parameters()], lr=0.01)
stopwatch.time_training()
if edit("collate_once"):
    loader = list(loader)
for _ in range(sized(36)):
    for batch in loader:
        optimizer.zero_grad()
        scores = head(global_add_pool(encoder(batch.x, batch.edge_index), batch.batch))
        torch.nn.functional.cross_entropy(scores, batch.y).backward()
        optimizer.step()
