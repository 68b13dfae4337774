"""snnTorch trains a spiking network, which sees the same image at each of 25 time steps."""

import snntorch
import torch
from torch import nn

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.hidden_neurons = nn.Linear(784, 500), snntorch.Leaky(beta=0.95)
        self.output, self.output_neurons = nn.Linear(500, 10), snntorch.Leaky(beta=0.95)

    def forward(self, images):
        hidden_voltage, voltage = self.hidden_neurons.reset_mem(), self.output_neurons.reset_mem()
        voltages, hoisted = [], self.hidden(images) if edit("hoist_first_layer") else None
        for _ in range(25):
            current = self.hidden(images) if hoisted is None else hoisted
            spikes, hidden_voltage = self.hidden_neurons(current, hidden_voltage)
            _, voltage = self.output_neurons(self.output(spikes), voltage)
            voltages.append(voltage)
        return torch.stack(voltages)


torch.manual_seed(0)
model, count = Network(), 64 * sized(50)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-4)
samples = torch.utils.data.TensorDataset(torch.rand(count, 784), torch.randint(10, (count,)))
stopwatch.time_training()
for images, labels in torch.utils.data.DataLoader(samples, 64, shuffle=True):
    voltages = model(images)
    if edit("one_loss"):
        loss = 25 * nn.functional.cross_entropy(voltages.flatten(0, 1), labels.repeat(25))
    else:
        loss = sum(nn.functional.cross_entropy(voltages[moment], labels) for moment in range(25))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
