"""torchvision reads and augments a folder of photos, with no workers, for a small ShuffleNet."""

import torch
import torchvision
from torchvision.transforms import v2

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
steps = [v2.ColorJitter(0.3, 0.3, 0.3, 0.1), v2.RandomResizedCrop(64)]
if edit("crop_first"):
    steps.reverse()
augmentation = v2.Compose([*steps, v2.ToImage(), v2.ToDtype(torch.float, scale=True)])
photos = torchvision.datasets.ImageFolder(made_up.photo_folder(8 * sized(48)), augmentation)
if edit("shrink_once"):
    photos.loader = {path: photos.loader(path).reduce(4) for path, _ in photos.samples}.get
model = torchvision.models.shufflenet_v2_x0_5(num_classes=4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
stopwatch.time_training()
for images, labels in torch.utils.data.DataLoader(photos, 8, shuffle=True):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
