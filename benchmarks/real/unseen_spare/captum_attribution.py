"""Captum explains a ResNet's answer for one image at a time, by integrated gradients."""

import torch
import torchvision
from captum.attr import IntegratedGradients

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=10).eval()
if edit("freeze"):
    model.requires_grad_(False)
explainer = IntegratedGradients(model)
for image in torch.randn(sized(24), 1, 3, 64, 64):
    with stopwatch.step("explain"):
        explainer.attribute(image, target=3, n_steps=16)
