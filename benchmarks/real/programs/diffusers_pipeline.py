"""A pipeline from diffusers draws images with a small U-Net, in eight denoising steps each."""

import diffusers
import torch

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
unet = diffusers.UNet2DModel(
    sample_size=32,
    layers_per_block=1,
    block_out_channels=(32, 64),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
pipeline = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())
batch_size = 2 if edit("batch") else 1
for _ in range(2 * sized(15) // batch_size):
    with stopwatch.step("generate"):
        pipeline(batch_size, num_inference_steps=8)
