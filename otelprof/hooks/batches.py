"""Counts the samples and tokens of a trainer's batch from its shapes, so that no device is waited for."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from otelprof import _native

_MAX_DEPTH = 3
_MAX_ITEMS = 16


def count(batch: object) -> None:
    with torch._C.DisableTorchFunction():
        tokens = _first_tensor(members_of(batch).get("input_ids"))
        if tokens is not None:
            _native.count_work("tokens", tokens.numel(), True)
        if (tensor := _first_tensor(batch) if tokens is None else tokens) is not None:
            _native.count_work("samples", tensor.shape[0], True)


def members_of(batch: object) -> dict[Any, Any]:
    """What a mapping holds already. Asking the mapping itself could make it load or compute a member."""
    if isinstance(batch, dict):
        return dict(dict.items(batch))
    attributes = getattr(batch, "__dict__", {}) if isinstance(batch, Mapping) else {}
    return next((value for value in attributes.values() if type(value) is dict and value), {})


def _first_tensor(value: object, depth: int = 0) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.dim() and not value.is_nested else None
    if depth < _MAX_DEPTH:
        items = value if isinstance(value, list | tuple) else members_of(value).values()
        for item in itertools.islice(items, _MAX_ITEMS):
            if (found := _first_tensor(item, depth + 1)) is not None:
                return found
    return None
