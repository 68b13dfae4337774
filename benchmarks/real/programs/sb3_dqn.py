"""DQN from stable-baselines3 learns CartPole, with an update after every four moves."""

import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

copies = 4 if edit("more_environments") else 1
environment = make_vec_env("CartPole-v1", copies, seed=0)
agent = stable_baselines3.DQN("MlpPolicy", environment, train_freq=4 // copies, seed=0, device="cpu")
stopwatch.time_training()
agent.learn(sized(8000, at_least=120))
