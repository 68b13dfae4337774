"""A pipeline from diffusers draws images with a small U-Net, in four denoising steps each."""

import diffusers
import torch

from corpus.programs import stopwatch

torch.manual_seed(0)
unet = diffusers.UNet2DModel(
    sample_size=16,
    layers_per_block=1,
    block_out_channels=(32, 64),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
pipeline = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())
pipeline.set_progress_bar_config(disable=True)
for _ in range(30):
    with stopwatch.step("generate"):
        pipeline(num_inference_steps=4)
