"""vector-quantize-pytorch trains an autoencoder of images with a codebook of 512 vectors."""

import torch
from torch import nn
from vector_quantize_pytorch import VectorQuantize

from benchmarks.real import stopwatch
from benchmarks.real.switches import sized

torch.manual_seed(0)
encoder = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.MaxPool2d(2),
    nn.GELU(),
    nn.Conv2d(16, 32, 3, padding=1),
    nn.MaxPool2d(2),
)
quantizer = VectorQuantize(dim=32, codebook_size=512, accept_image_fmap=True)
decoder = nn.Sequential(
    *(nn.Upsample(scale_factor=2), nn.Conv2d(32, 16, 3, padding=1), nn.GELU()),
    *(nn.Upsample(scale_factor=2), nn.Conv2d(16, 1, 3, padding=1)),
)
optimizer = torch.optim.AdamW([*encoder.parameters(), *decoder.parameters()], lr=3e-4)
loader = torch.utils.data.DataLoader(torch.rand(64 * sized(70), 1, 28, 28), 64, shuffle=True)
stopwatch.time_training()
for images in loader:
    optimizer.zero_grad()
    codes, _, commitment = quantizer(encoder(images))
    ((decoder(codes) - images).abs().mean() + 10 * commitment).backward()
    optimizer.step()
