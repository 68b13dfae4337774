"""torchvision's SSDlite finds objects in one photo at a time."""

import torch
from torchvision.models.detection import ssdlite320_mobilenet_v3_large
from torchvision.transforms.functional import to_tensor

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
# Users drop boxes with a score under 0.5, and the model can do that before it suppresses overlaps.
options = {"score_thresh": 0.5} if edit("threshold_first") else {}
model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=21, **options).eval()
for photo in [made_up.photo() for _ in range(sized(40))]:
    images = [to_tensor(photo)]
    with torch.no_grad(), stopwatch.step("infer"):
        (found,) = model(images)
    boxes = found["boxes"][found["scores"] > 0.5].tolist()
