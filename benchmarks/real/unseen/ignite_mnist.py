"""Ignite trains a convolutional network on MNIST, and evaluates it on both sets after each epoch."""

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
    *(nn.Conv2d(10, 20, 5), nn.Dropout2d(), nn.MaxPool2d(2), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, 10)),
)
preparation = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.13, 0.31)])
parts = [made_up.mnist(64 * sized(batches), preparation) for batches in (50, 8)]
if edit("data_as_tensors"):
    parts = [TensorDataset((part.data[:, None] / 255 - 0.13) / 0.31, part.targets) for part in parts]
training, validation = DataLoader(parts[0], 64, shuffle=True), DataLoader(parts[1], 256)
criterion = nn.CrossEntropyLoss()
trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.5), criterion)
evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy(), "loss": Loss(criterion)})


@trainer.on(Events.EPOCH_COMPLETED)
def evaluate():
    for loader in [validation] if edit("evaluate_less") else [training, validation]:
        print(evaluator.run(loader).metrics)


stopwatch.time_training()
trainer.run(training, max_epochs=3)
