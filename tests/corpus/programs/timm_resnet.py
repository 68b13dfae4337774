"""A small ResNet from timm, with timm's mixup, optimizer and moving average."""

import timm
import timm.data
import timm.loss
import timm.optim
import timm.utils
import torch

from corpus.programs import stopwatch

timm.utils.random_seed(0)
model = timm.create_model("test_resnet", num_classes=10)
average = timm.utils.ModelEmaV3(model)
optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.01)
mixup, criterion = timm.data.Mixup(num_classes=10), timm.loss.SoftTargetCrossEntropy()
samples = torch.utils.data.TensorDataset(torch.randn(480, 3, 64, 64), torch.randint(10, (480,)))
stopwatch.time_training()
for batch in torch.utils.data.DataLoader(samples, 8):
    images, targets = mixup(*batch)
    optimizer.zero_grad()
    criterion(model(images), targets).backward()
    optimizer.step()
    average.update(model)
