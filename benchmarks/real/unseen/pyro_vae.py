"""Pyro trains a variational autoencoder on binary images, with one optimizer for each parameter."""

import pyro
import pyro.distributions as distributions
import torch
from torch import nn

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

pyro.set_rng_seed(0)
pyro.clear_param_store()
encoder = nn.Sequential(nn.Linear(784, 400), nn.Softplus(), nn.Linear(400, 100))
decoder = nn.Sequential(nn.Linear(50, 400), nn.Softplus(), nn.Linear(400, 784), nn.Sigmoid())


def model(images):
    pyro.module("decoder", decoder)
    with pyro.plate("images", len(images)):
        code = pyro.sample("code", distributions.Normal(images.new_zeros(len(images), 50), 1).to_event(1))
        pyro.sample("pixels", distributions.Bernoulli(decoder(code)).to_event(1), obs=images)


def guide(images):
    pyro.module("encoder", encoder)
    with pyro.plate("images", len(images)):
        mean, log_scale = encoder(images).chunk(2, dim=1)
        pyro.sample("code", distributions.Normal(mean, log_scale.exp()).to_event(1))


if edit("no_validation"):
    pyro.enable_validation(False)
inference = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), pyro.infer.Trace_ELBO())
loader = torch.utils.data.DataLoader((torch.rand(128 * 25, 784) < 0.13).float(), 128, shuffle=True)
end_step = stopwatch.time_steps("train")
for _ in range(sized(10)):
    for images in loader:
        inference.step(images)
        end_step()
