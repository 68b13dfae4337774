import torch
from torch import nn


class Training:
    def __init__(self, model=None, batch=None, optimizer=torch.optim.AdamW):
        torch.manual_seed(0)
        self.model = model() if model else nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
        self.batch = torch.randn(*(batch or (4, 8)))
        self.optimizer = optimizer(self.model.parameters(), lr=1e-3)

    def loss(self, batch=None):
        return self.model(self.batch if batch is None else batch).square().mean()

    def step(self, batch=None):
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        return loss

    def run(self, steps):
        return [self.step() for _ in range(steps)]


def convolutional():
    def model():
        layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(8 * 9, 4))

    return Training(model, (2, 3, 8, 8))


def transformer():
    def model():
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)

    return Training(model, (2, 6, 16))


MODELS = [Training, convolutional, transformer]


def captured(function):
    """A CUDA graph of the function, which has first run once on a side stream."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        function()
    return graph
