"""fastai fits its tabular model to a data frame, with its own optimizer and one-cycle schedule."""

import functools

import numpy as np
import pandas as pd
import torch
from fastai.tabular import all as fastai

from benchmarks.real import stopwatch
from benchmarks.real.switches import edit, sized


class TimeSteps(fastai.Callback):
    """fastai's optimizers are not torch's, so the stopwatch cannot hook them."""

    def after_step(self):
        end_step()


fastai.set_seed(0)
rows = 80 * sized(250, at_least=2)
categories = {f"category{number}": np.random.randint(12, size=rows) for number in range(6)}
amounts = {f"amount{number}": np.random.randn(rows) for number in range(3)}
frame = pd.DataFrame({**categories, **amounts, "label": np.random.choice(["low", "high"], rows)})
loaders = fastai.TabularDataLoaders.from_df(
    frame,
    procs=[fastai.Categorify, fastai.FillMissing, fastai.Normalize],
    cat_names=list(categories),
    cont_names=list(amounts),
    y_names="label",
    num_workers=1 if edit("workers") else 0,
)
optimizer = fastai.Adam
if edit("torch_optimizer"):
    optimizer = functools.partial(fastai.OptimWrapper, opt=torch.optim.AdamW, fused=True)
learner = fastai.tabular_learner(loaders, metrics=fastai.accuracy, opt_func=optimizer, cbs=TimeSteps)
end_step = stopwatch.time_steps("train")
learner.fit_one_cycle(2)
