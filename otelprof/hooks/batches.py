"""Counts the samples and tokens of a trainer's batch from its shapes, so that no device is waited for."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from otelprof import _native

_MAX_DEPTH = 3
_MAX_ITEMS = 16


def count(batch: object) -> None:
    tokens = (
        _first_tensor(batch["input_ids"]) if isinstance(batch, Mapping) and "input_ids" in batch else None
    )
    if tokens is not None:
        _native.count_work("tokens", tokens.numel(), True)
    if (tensor := _first_tensor(batch) if tokens is None else tokens) is not None:
        _native.count_work("samples", tensor.shape[0], True)


def _first_tensor(value: object, depth: int = 0) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.dim() and not value.is_nested else None
    if depth < _MAX_DEPTH and isinstance(value, Mapping | list | tuple):
        for item in itertools.islice(value.values() if isinstance(value, Mapping) else value, _MAX_ITEMS):
            if (found := _first_tensor(item, depth + 1)) is not None:
                return found
    return None
