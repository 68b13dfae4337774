"""Kornia augments each batch inside the training loop of a small convolutional network."""

import kornia.augmentation as augment
import torch
from torch import nn

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
steps = [augment.ColorJiggle(0.1, 0.1, 0.1, 0.1), augment.RandomResizedCrop((32, 32))]
if edit("crop_first"):
    steps.reverse()
augmentation = augment.AugmentationSequential(
    *steps, augment.RandomHorizontalFlip(), augment.RandomAffine(15)
)
model = nn.Sequential(
    *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(64 * 6 * 6, 10)),
)
optimizer = torch.optim.AdamW(model.parameters())
samples = torch.utils.data.TensorDataset(torch.rand(320, 3, 64, 64), torch.randint(10, (320,)))
stopwatch.time_training()
for _ in range(sized(10)):
    for images, labels in torch.utils.data.DataLoader(samples, 32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(augmentation(images)), labels).backward()
        optimizer.step()
