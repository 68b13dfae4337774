"""OpenAI's Whisper turns clips of 30 s into 24 tokens each, with a narrow model."""

import torch
import whisper

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
model = whisper.Whisper(whisper.ModelDimensions(80, 1500, 128, 2, 2, 51865, 448, 128, 2, 2)).eval()
# Whisper leaves this table for a checkpoint to fill.
torch.nn.init.normal_(model.decoder.positional_embedding)
if edit("attention_by_hand"):
    whisper.model.MultiHeadAttention.use_sdpa = False
options = whisper.DecodingOptions(language="en", sample_len=24, without_timestamps=True, fp16=False)
clips = torch.randn(4 * sized(5), whisper.audio.N_SAMPLES) / 10
for batch in clips.split(4 if edit("batch") else 1):
    with stopwatch.step("generate"):
        whisper.decode(model, whisper.log_mel_spectrogram(batch), options)
