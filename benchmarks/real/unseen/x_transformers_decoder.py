"""x-transformers trains a language model of bytes, with rotary positions."""

import torch
from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
layers = Decoder(dim=128, depth=2, heads=4, rotary_pos_emb=True, attn_flash=edit("flash_attention"))
model = AutoregressiveWrapper(TransformerWrapper(num_tokens=256, max_seq_len=512, attn_layers=layers))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
loader = torch.utils.data.DataLoader(torch.randint(256, (sized(40), 513)), 1)
stopwatch.time_training()
for tokens in loader:
    model(tokens).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
