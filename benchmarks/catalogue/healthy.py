"""Jobs with nothing to mend, though their steps or their memory may vary."""

import io
import random

import torch

from benchmarks.catalogue.training import Training, busy_processes, case, loader


@case()
def steady():
    Training().run([None] * 600)


@case()
def short_steps():
    Training().run([torch.ones(4, 256)] * 1500)


@case()
def beside_busy_processes():
    with busy_processes(2):
        Training().run([None] * 400)


@case()
def beside_bursts():
    training = Training()
    for _ in range(3):
        training.run([None] * random.randrange(60, 120))
        with busy_processes(4):
            training.run([None] * random.randrange(3, 20))


@case()
def varied_sizes():
    rows = torch.randn(4096, 256)
    Training().run(rows[: round(min(random.lognormvariate(5.3, 0.7), 4096)) + 1] for _ in range(500))


@case()
def bucketed_sizes():
    rows = torch.randn(1024, 256)
    Training().run(rows[: 64 << (number % 5)] for number in range(300))


@case()
def persistent_workers():
    training, batches = Training(), loader(60, num_workers=1, persistent_workers=True)
    for _ in range(5):
        training.run(batches)


@case()
def evaluation_and_checkpoints():
    training = Training()
    for _ in range(4):
        training.model.train()
        training.run(loader(80))
        training.model.eval()
        with torch.no_grad():
            for batch in loader(20):
                training.model(batch)
        torch.save(training.model.state_dict(), io.BytesIO())


@case()
def a_cache_fills_up():
    cache = {}
    for _ in Training().steps(400):
        if (key := random.randrange(80)) not in cache:
            cache[key] = torch.ones(2**18)


@case()
def a_second_optimizer_every_fifth_step():
    generator = Training()
    for number in Training().steps(300):
        if number % 5 == 4:
            generator.step()


@case(ranks=2)
def two_even_ranks():
    Training(2).run([None] * 250)
