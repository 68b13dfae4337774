"""One slow step early on, and a lasting change later."""

import time

from benchmarks.catalogue.training import Training
from benchmarks.real import stopwatch


def fetch_config():
    time.sleep(0.4)


def track_average():
    time.sleep(0.008)


training = Training()
stopwatch.time_training()
for number in training.steps(230):
    if number == 20:
        fetch_config()
    if number >= 100:
        track_average()
