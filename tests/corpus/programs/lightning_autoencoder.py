"""Lightning trains an autoencoder for three epochs, and validates and saves after each."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from corpus.programs import stopwatch


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 16))
        self.decoder = nn.Sequential(nn.Linear(16, 512), nn.ReLU(), nn.Linear(512, 784))

    def training_step(self, images):
        return nn.functional.mse_loss(self.decoder(self.encoder(images)), images)

    def validation_step(self, images):
        self.log("error", self.training_step(images))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
images = torch.rand(40 * 128, 784)
trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False, enable_progress_bar=False)
stopwatch.time_training()
trainer.fit(Autoencoder(), DataLoader(images, 128, shuffle=True), DataLoader(images[:512], 128))
