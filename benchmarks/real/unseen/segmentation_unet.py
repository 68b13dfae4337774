"""segmentation-models-pytorch trains a U-Net with a MobileNet encoder, under a Dice loss."""

import segmentation_models_pytorch as segmentation
import torch

from benchmarks.real import stopwatch
from benchmarks.real.switches import sized

torch.manual_seed(0)
model = segmentation.Unet("mobilenet_v2", encoder_weights=None, classes=1)
criterion, optimizer = segmentation.losses.DiceLoss("binary"), torch.optim.Adam(model.parameters(), 2e-4)
count = 2 * sized(30)
pets = torch.utils.data.TensorDataset(torch.randn(count, 3, 64, 64), torch.randint(2, (count, 1, 64, 64)))
stopwatch.time_training()
for images, masks in torch.utils.data.DataLoader(pets, 2, shuffle=True):
    optimizer.zero_grad()
    scores = model(images)
    criterion(scores, masks).backward()
    optimizer.step()
    counts = segmentation.metrics.get_stats((scores > 0).long(), masks, mode="binary")
    overlap = segmentation.metrics.iou_score(*counts, reduction="micro")
