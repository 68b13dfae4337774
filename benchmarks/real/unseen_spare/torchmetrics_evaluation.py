"""TorchMetrics scores the pictures that a small network denoises, by SSIM and PSNR."""

import torch
from torch import nn
from torchmetrics import MetricCollection
from torchmetrics.image import PeakSignalNoiseRatio, StructuralSimilarityIndexMeasure

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 3, 1)
).eval()
metrics = MetricCollection([StructuralSimilarityIndexMeasure(data_range=1.0), PeakSignalNoiseRatio(1.0)])
score = metrics.update if edit("update_only") else metrics
for clean in torch.utils.data.DataLoader(torch.rand(4 * sized(100), 3, 96, 96), 4):
    with stopwatch.step("inference"), torch.no_grad():
        score(model(clean + 0.1 * torch.randn_like(clean)), clean)
print(metrics.compute())
