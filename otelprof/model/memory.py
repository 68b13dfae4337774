"""What a device's memory was made of at its highest. See `native/model/peak.h`."""

import json
import math
from collections.abc import Iterable

from msgspec import Struct

CATEGORIES = ("parameters", "gradients", "optimizer_state", "activations", "temporary", "unknown")


class Holder(Struct):
    """The blocks of one category that one op of one line has allocated."""

    category: str
    bytes: int
    site: str | None = None
    # The line that this has called in a library other than torch.
    library_site: str = ""
    op: str = ""
    # These two are of its largest block.
    module: str = ""
    shape: str = ""
    blocks: int = 0


class Point(Struct, array_like=True):
    # From the step's start.
    offset_ns: int
    # In the order of `CATEGORIES`.
    bytes: list[int]
    # The part of those that grows with the batch.
    scaling_bytes: int


class Peak(Struct, kw_only=True):
    rank: int = 0
    device: str
    bytes: int
    # Largest first. They add up to `bytes`.
    holders: list[Holder]
    # The recorded step, if there is one, and when in it the peak came.
    step: int | None = None
    offset_ns: int = 0
    step_ns: int = 0
    phase: str = ""
    op: str = ""
    module: str = ""
    input_shape: str = ""
    scaling_bytes: int = 0
    # The activations that numbered layers hold: all of them, and the most that one does.
    layers_bytes: int = 0
    one_layer_bytes: int = 0
    # The highest point in each part of the step.
    curve: list[Point] = []
    # Only a summary has the rest. The batch is the first dimension of `input_shape`.
    largest_batch: int | None = None
    # By `checkpointing`, `narrower_type` and `largest_line`.
    savings_bytes: dict[str, int] = {}


class Footprint(Struct):
    parameter_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_state_bytes: int = 0
    # The parameters that need gradients.
    trainable_bytes: int = 0


def highest(peaks: Iterable[Peak]) -> dict[str, Peak]:
    """By device."""
    return {peak.device: peak for peak in sorted(peaks, key=lambda each: each.bytes)}


def elements_in(shape: str) -> int:
    """0 if it is unknown."""
    return int(math.prod(json.loads(shape))) if shape else 0


def batch_of(shape: str) -> int:
    return int(json.loads(shape)[0]) if shape else 0
