"""Lightning with validation and checkpoints, and no profiler code.

pip install lightning
otelprof run -- python examples/train_lightning.py
"""

import tempfile

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 64))

    def training_step(self, batch):
        return nn.functional.mse_loss(self.layers(batch), batch)

    def validation_step(self, batch):
        self.log("validation_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


with tempfile.TemporaryDirectory() as folder:
    trainer = lightning.Trainer(
        max_epochs=3, default_root_dir=folder, logger=False, enable_progress_bar=False
    )
    trainer.fit(Autoencoder(), DataLoader(torch.randn(480, 64), 32), DataLoader(torch.randn(9600, 64), 32))
