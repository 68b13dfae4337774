"""torchvision augments large images on the training thread, for a small ShuffleNet."""

import time

import torch
import torchvision
from torchvision.transforms import v2

from corpus.programs import stopwatch

torch.manual_seed(0)
augmentation = v2.Compose(
    [
        v2.ColorJitter(0.3, 0.3, 0.3, 0.1),
        v2.RandomResizedCrop(32),
        v2.ToImage(),
        v2.ToDtype(torch.float, True),
    ]
)
images = torchvision.datasets.FakeData(160, (3, 320, 320), transform=augmentation)
model = torchvision.models.ShuffleNetV2([1, 1, 1], [24, 48, 96, 192, 256], num_classes=10)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
stopwatch.time_training()
start, training_seconds = time.perf_counter(), 0
for batch, labels in torch.utils.data.DataLoader(images, 4):
    fetched = time.perf_counter()
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(batch), labels).backward()
    optimizer.step()
    training_seconds += time.perf_counter() - fetched
assert training_seconds < 0.6 * (time.perf_counter() - start), "the job is meant to wait for its data"
