"""MONAI trains a 3D U-Net on patches, which its transforms cut from volumes on disk."""

import monai
import numpy as np
import torch
from monai import transforms

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

monai.utils.set_determinism(0)
keys, files = ["image", "label"], []
for number in range(4):
    files.append({key: f"{key}{number}.npy" for key in keys})
    for key, volume in zip(keys, monai.data.create_test_image_3d(80, 80, 80, num_seg_classes=1), strict=True):
        np.save(files[-1][key], volume)
preparation = transforms.Compose(
    [
        transforms.LoadImaged(keys),
        transforms.EnsureChannelFirstd(keys, channel_dim="no_channel"),
        transforms.ScaleIntensityd("image"),
        transforms.RandCropByPosNegLabeld(keys, "label", (32, 32, 32), num_samples=2),
        transforms.RandRotate90d(keys, prob=0.5),
    ]
)
volumes = (monai.data.CacheDataset if edit("cache_dataset") else monai.data.Dataset)(files, preparation)
loader = monai.data.DataLoader(volumes, batch_size=2, shuffle=True)
model = monai.networks.nets.UNet(3, 1, 1, channels=(16, 32, 64), strides=(2, 2), num_res_units=2)
criterion, optimizer = monai.losses.DiceLoss(sigmoid=True), torch.optim.Adam(model.parameters())
stopwatch.time_training()
for _ in range(sized(18)):
    for batch in loader:
        images, labels = batch["image"], batch["label"]
        if edit("plain_tensors"):
            images, labels = images.as_tensor(), labels.as_tensor()
        optimizer.zero_grad()
        criterion(model(images), labels).backward()
        optimizer.step()
