"""A U-Net from diffusers learns to predict noise, in a loop under accelerate."""

import accelerate
import diffusers
import torch

from benchmarks.real import stopwatch
from benchmarks.real.switches import sized

torch.manual_seed(0)
unet = diffusers.UNet2DModel(
    sample_size=32,
    layers_per_block=1,
    block_out_channels=(32, 32, 64),
    down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
)
scheduler, accelerator = diffusers.DDPMScheduler(), accelerate.Accelerator(cpu=True)
loader = torch.utils.data.DataLoader(torch.randn(4 * sized(40), 3, 32, 32), 4, shuffle=True)
unet, optimizer, loader = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), lr=1e-4), loader)
stopwatch.time_training()
for images in loader:
    noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
    predicted = unet(scheduler.add_noise(images, noise, times), times).sample
    accelerator.backward(torch.nn.functional.mse_loss(predicted, noise))
    accelerator.clip_grad_norm_(unet.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
