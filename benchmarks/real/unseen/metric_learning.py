"""pytorch-metric-learning trains an embedding on the semi-hard triplets that it mines from each batch."""

import torch
from pytorch_metric_learning import distances, losses, miners
from torch import nn

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 128))
distance, optimizer = distances.CosineSimilarity(), torch.optim.Adam(model.parameters())
criterion = losses.TripletMarginLoss(margin=0.2, distance=distance)
miner = miners.TripletMarginMiner(margin=0.2, distance=distance, type_of_triplets="semihard")
if edit("hardest_triplets"):
    miner = miners.BatchHardMiner(distance=distance)
count = 256 * sized(50)
samples = torch.utils.data.TensorDataset(torch.randn(count, 512), torch.randint(10, (count,)))
stopwatch.time_training()
for features, labels in torch.utils.data.DataLoader(samples, 256, shuffle=True):
    optimizer.zero_grad()
    embeddings = model(features)
    criterion(embeddings, labels, miner(embeddings, labels)).backward()
    optimizer.step()
