"""skorch fits a classifier for five epochs, and validates after each."""

import skorch
import torch
from torch import nn

from corpus.programs import stopwatch

torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(100, 768), nn.ReLU(), nn.Linear(768, 768), nn.ReLU(), nn.Linear(768, 4))
classifier = skorch.NeuralNetClassifier(layers, criterion=nn.CrossEntropyLoss, max_epochs=5, verbose=0)
stopwatch.time_training()
classifier.fit(torch.randn(4000, 100).numpy(), torch.randint(4, (4000,)).numpy())
