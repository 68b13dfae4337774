"""A GCN from PyTorch Geometric trains on the whole of a graph with the size and sparsity of Cora."""

import torch
import torch_geometric
from torch.nn import functional
from torch_geometric.nn import GCNConv

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized


class GCN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = GCNConv(1433, 16, cached=edit("cache_normalization"))
        self.second = GCNConv(16, 7, cached=edit("cache_normalization"))

    def forward(self, features, edges):
        if edit("dropout_on_non_zeros"):
            kept = functional.dropout(features[non_zeros], 0.5, self.training)
            features = torch.zeros_like(features).index_put_(non_zeros, kept)
        else:
            features = functional.dropout(features, 0.5, self.training)
        hidden = self.first(features, edges).relu()
        return self.second(functional.dropout(hidden, 0.5, self.training), edges)


torch_geometric.seed_everything(0)
words, labels = (torch.rand(2708, 1433) < 0.0127).float(), torch.randint(7, (2708,))
citations, non_zeros = torch.randint(2708, (2, 10_556)), words.nonzero(as_tuple=True)
model = GCN()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
stopwatch.time_training()
for _ in range(sized(70)):
    optimizer.zero_grad()
    functional.cross_entropy(model(words, citations)[:140], labels[:140]).backward()
    optimizer.step()
