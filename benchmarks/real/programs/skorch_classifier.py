"""skorch fits a classifier to NumPy arrays, and validates after each epoch."""

import skorch
import torch
from torch import nn

from benchmarks.real import stopwatch
from benchmarks.real.switches import sized

torch.manual_seed(0)
layers = nn.Sequential(
    nn.Linear(100, 512), nn.ReLU(), nn.Dropout(0.5), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4)
)
classifier = skorch.NeuralNetClassifier(layers, criterion=nn.CrossEntropyLoss, max_epochs=sized(16))
features, labels = torch.randn(6400, 100).numpy(), torch.randint(4, (6400,)).numpy()
stopwatch.time_training()
classifier.fit(features, labels)
