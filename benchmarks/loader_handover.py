"""What a DataLoader's worker costs the thread that takes its batches. `analysis/workers.py` uses these."""

import time

import torch
from torch.utils.data import DataLoader, Dataset


class Batches(Dataset[list[torch.Tensor]]):
    def __init__(self, elements: int) -> None:
        self.elements = elements

    def __getitem__(self, index: int) -> list[torch.Tensor]:
        return [torch.ones(self.elements), torch.ones(8), torch.ones(8)]


def measure(elements: int, batches: int) -> tuple[float, float]:
    """The thread's CPU seconds to start a worker, and to receive and read each batch."""
    began = time.thread_time()
    loader = iter(DataLoader(Batches(elements), None, sampler=range(batches + 1), num_workers=1))
    next(loader)
    started = time.thread_time()
    for batch in loader:
        batch[0].sum()
    return started - began, (time.thread_time() - started) / batches


if __name__ == "__main__":
    torch.set_num_threads(1)
    start, small = measure(8, 300)
    _, large = measure(10**7, 30)
    print(f"To start a worker: {start * 1e3:.0f} ms")
    print(f"For a tensor: {small / 3 * 1e3:.2f} ms, and {(large - small) * 100:.1f} ns for each element")
