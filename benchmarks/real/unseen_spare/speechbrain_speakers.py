"""SpeechBrain's Brain trains an x-vector network to tell speakers apart, from clips of varied length."""

import random

import speechbrain
import torch
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.Xvector import Classifier, Xvector

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized


class Speakers(speechbrain.Brain):
    def compute_forward(self, batch, stage):
        sound, lengths = batch.sound
        return self.modules.head(self.modules.encoder(self.modules.features(sound), lengths))

    def compute_objectives(self, predictions, batch, stage):
        return speechbrain.nnet.losses.nll_loss(predictions, batch.speaker.data)


random.seed(0)
torch.manual_seed(0)
clips = [
    {"sound": torch.randn(int(16_000 * random.lognormvariate(0.5, 0.4))), "speaker": torch.randint(28, (1,))}
    for _ in range(8 * sized(40))
]
if edit("group_by_length"):
    clips.sort(key=lambda clip: len(clip["sound"]))
modules = {
    "features": Fbank(n_mels=24),
    "encoder": Xvector(in_channels=24, tdnn_channels=[128, 128, 128, 128, 384], lin_neurons=128),
    "head": Classifier([None, None, 128], lin_neurons=128, out_neurons=28),
}
brain = Speakers(modules, torch.optim.Adam, run_opts={"device": "cpu"})
loader = torch.utils.data.DataLoader(clips, 8, collate_fn=speechbrain.dataio.batch.PaddedBatch)
stopwatch.time_training()
brain.fit(range(1), loader)
