"""TorchRL collects 200 moves of Pendulum, and then makes 16 updates by PPO."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import GymEnv, SerialEnv
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

torch.manual_seed(0)
environment = (
    SerialEnv(4, lambda: GymEnv("Pendulum-v1")) if edit("more_environments") else GymEnv("Pendulum-v1")
)
network = torch.nn.Sequential(MLP(3, 2, num_cells=[256, 256]), NormalParamExtractor())
policy = ProbabilisticActor(
    TensorDictModule(network, ["observation"], ["loc", "scale"]),
    in_keys=["loc", "scale"],
    distribution_class=TanhNormal,
    return_log_prob=True,
)
critic = ValueOperator(MLP(3, 1, num_cells=[256, 256]), in_keys=["observation"])
collector = Collector(environment, policy, frames_per_batch=200, total_frames=200 * sized(12))
buffer = ReplayBuffer(storage=LazyTensorStorage(200), sampler=SamplerWithoutReplacement(), batch_size=50)
advantage, criterion = GAE(gamma=0.99, lmbda=0.95, value_network=critic), ClipPPOLoss(policy, critic)
optimizer = torch.optim.Adam(criterion.parameters(), 3e-4)
stopwatch.time_training()
for moves in collector:
    for _ in range(4):
        advantage(moves)
        buffer.extend(moves.reshape(-1))
        for _ in range(4):
            losses = criterion(buffer.sample())
            (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
            torch.nn.utils.clip_grad_norm_(criterion.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
