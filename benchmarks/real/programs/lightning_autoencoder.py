"""Lightning trains an autoencoder on MNIST for three epochs, and validates and saves after each."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import ToTensor

from benchmarks.real import made_up, stopwatch
from benchmarks.real.switches import edit, sized


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 128), nn.ReLU(), nn.Linear(128, 784))

    def training_step(self, batch):
        images = batch[0].flatten(1)
        return nn.functional.mse_loss(self.decoder(self.encoder(images)), images)

    def validation_step(self, batch):
        self.log("error", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
training, validation = (made_up.mnist(64 * sized(batches), ToTensor()) for batches in (160, 16))
if edit("data_as_tensors"):
    training, validation = (TensorDataset(part.data / 255, part.targets) for part in (training, validation))
trainer = lightning.Trainer(
    max_epochs=3, accelerator="cpu", logger=False, enable_progress_bar=not edit("no_progress_bar")
)
stopwatch.time_training()
trainer.fit(Autoencoder(), DataLoader(training, 64, shuffle=True), DataLoader(validation, 64))
