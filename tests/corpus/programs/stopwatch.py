"""A job's own account of its steps, which is written to `own-RANK.json` at exit."""

import atexit
import collections
import contextlib
import json
import os
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

_times_ns = collections.defaultdict(list)


@contextlib.contextmanager
def step(name):
    start = time.perf_counter_ns()
    yield
    _times_ns[name].append(time.perf_counter_ns() - start)


def time_training():
    """From now on, each step of an optimizer ends a step named `train` and begins the next."""
    start = time.perf_counter_ns()

    def end_step(*_):
        nonlocal start
        end = time.perf_counter_ns()
        _times_ns["train"].append(end - start)
        start = end

    register_optimizer_step_post_hook(end_step)


@atexit.register
def _save():
    Path(f"own-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(_times_ns))
