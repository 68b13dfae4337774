"""GPyTorch fits an exact Gaussian process to 700 points."""

import gpytorch
import torch

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized


class Process(gpytorch.models.ExactGP):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.mean = gpytorch.means.ConstantMean()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, points):
        return gpytorch.distributions.MultivariateNormal(self.mean(points), self.kernel(points))


torch.manual_seed(0)
points = torch.rand(700, 3)
values = torch.sin(6 * points).sum(1) + 0.2 * torch.randn(700)
likelihood = gpytorch.likelihoods.GaussianLikelihood()
model = Process(points, values, likelihood).train()
evidence = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
stopwatch.time_training()
with gpytorch.settings.max_cholesky_size(0 if edit("conjugate_gradients") else 800):
    for _ in range(sized(100)):
        optimizer.zero_grad()
        (-evidence(model(points), values)).backward()
        optimizer.step()
