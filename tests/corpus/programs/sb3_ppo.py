"""PPO from stable-baselines3 on CartPole: eight rollouts, each followed by 16 updates."""

import stable_baselines3

from corpus.programs import stopwatch

agent = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", n_steps=256, n_epochs=4, seed=0, device="cpu")
stopwatch.time_training()
agent.learn(8 * 256)
