"""Gives a compiled model a new batch size at steps 20, 40, 60, 80 and 100."""

import torch

from benchmarks.catalogue.training import Training
from benchmarks.real import stopwatch

training = Training()
training.model = torch.compile(training.model, backend="aot_eager", dynamic=False)
stopwatch.time_training()
training.run(torch.ones(256 + number // 20, 256) for number in range(120))
