"""A ResNet from timm trains with timm's mixup, optimizer and moving average."""

import timm
import timm.data
import timm.loss
import timm.optim
import timm.utils
import torch

from benchmarks.real import stopwatch
from benchmarks.real.switches import sized

timm.utils.random_seed(0)
model = timm.create_model("resnet10t", num_classes=10)
average = timm.utils.ModelEmaV3(model)
optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.01)
mixup, criterion = timm.data.Mixup(num_classes=10), timm.loss.SoftTargetCrossEntropy()
count = 8 * sized(40)
samples = torch.utils.data.TensorDataset(torch.randn(count, 3, 96, 96), torch.randint(10, (count,)))
stopwatch.time_training()
for batch in torch.utils.data.DataLoader(samples, 8):
    images, targets = mixup(*batch)
    optimizer.zero_grad()
    criterion(model(images), targets).backward()
    optimizer.step()
    average.update(model)
