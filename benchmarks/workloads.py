import torch
from torch import nn


class Workload:
    def __init__(self, name, model, batch):
        self.name = name
        self.model = model
        self.batch = batch
        # The weights must not drift into values, such as denormals, that change the step's time.
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-9)

    def step(self):
        self.optimizer.zero_grad()
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()

    def count_ops(self):
        self.step()
        with torch.profiler.profile() as profiler:
            self.step()
        return len(profiler.events())


def one_layer():
    return Workload("one layer", nn.Linear(4, 4), torch.ones(2, 4))


def launch_bound():
    """Tiny ops, so that any cost for each op shows in full."""
    torch.manual_seed(0)
    layers = (layer for _ in range(16) for layer in (nn.Linear(16, 16), nn.ReLU()))
    return Workload("launch-bound", nn.Sequential(*layers), torch.randn(8, 16))


def transformer(batch=4):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    return Workload("transformer", nn.TransformerEncoder(layer, 2), torch.randn(batch, 64, 128))


def large_transformer():
    return transformer(batch=16)


def convolutions():
    blocks = (nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(6))
    return Workload("convolutions", nn.Sequential(*blocks), torch.randn(8, 16, 32, 32))


def _policy(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


class _Agent(Workload):
    def __init__(self, name, calls, updates):
        super().__init__(name, _policy(2), torch.randn(128, 4))
        self.calls, self.updates, self.observation = calls, updates, torch.randn(1, 4)

    def step(self):
        with torch.no_grad():
            for _ in range(self.calls):
                self.model(self.observation).argmax(-1)
        for _ in range(self.updates):
            super().step()


def agent():
    """200 tiny calls of the model for each update."""
    return _Agent("agent", 200, 1)


def agent_with_epochs():
    """As PPO does, it follows each rollout with many short updates."""
    return _Agent("agent with epochs", 256, 16)


class _SwitchesMode(Workload):
    def step(self):
        # Hugging Face's trainer does this in each step.
        self.model.train()
        super().step()


def many_modules():
    """10,000 modules, each of which does almost nothing."""
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()) for _ in range(2500))
    return _SwitchesMode("many modules", nn.Sequential(*blocks), torch.randn(8, 4))


class _PerSample(Workload):
    def __init__(self):
        super().__init__("per-sample gradients", nn.Linear(4, 1), torch.randn(256, 4))
        self.body = nn.Sequential(*(nn.Linear(4, 4) for _ in range(500))).requires_grad_(False)

    def step(self):
        self.optimizer.zero_grad()
        for sample in self.body(self.batch):
            self.model(sample).backward()
        self.optimizer.step()


def per_sample_gradients():
    """256 backward passes of a small head in each step, on top of a frozen model of 500 layers."""
    return _PerSample()


class _FromLoader(Workload):
    def __init__(self):
        model = nn.Sequential(nn.Embedding(1000, 128), transformer().model)
        super().__init__("tokens from a loader", model, None)
        self.batches = self._epochs(torch.utils.data.DataLoader(torch.randint(1000, (256, 64)), batch_size=4))

    @staticmethod
    def _epochs(loader):
        while True:
            yield from loader

    def step(self):
        self.batch = next(self.batches)
        super().step()


def tokens_from_a_loader():
    return _FromLoader()


class _Server:
    def __init__(self):
        self.model, self.request = transformer().model.eval(), torch.randn(4, 64, 128)

    def step(self):
        with torch.inference_mode():
            self.model(self.request)


def server():
    """Each call of a small transformer is a step."""
    return _Server()
