"""PPO from stable-baselines3 learns CartPole, with a rollout of 512 moves before every 80 updates."""

import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized

copies = 8 if edit("more_environments") else 1
environment = make_vec_env("CartPole-v1", copies, seed=0)
agent = stable_baselines3.PPO("MlpPolicy", environment, n_steps=512 // copies, seed=0, device="cpu")
stopwatch.time_training()
agent.learn(512 * sized(14))
