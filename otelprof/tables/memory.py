"""Memory on the host and on devices, and what it was made of at its highest. See `native/model/peak.h`."""

import functools
import json
import math
from collections.abc import Iterable

from msgspec import Struct

from otelprof.tables.site import NO_SITE, Site

CATEGORIES = ("parameters", "gradients", "optimizer_state", "activations", "temporary", "unknown")


class Holder(Struct):
    """The blocks of one category that one op of one line has allocated."""

    category: str
    bytes: int
    site: Site | None = None
    # The line that this has called in a library other than torch.
    library_site: Site = NO_SITE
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


class Kept(Struct, array_like=True, gc=False):
    """What a deep step allocated beyond what it freed, on the device where that was most."""

    # The line with the largest part, and that part.
    site: Site
    bytes: int
    library_site: Site = NO_SITE
    device: str = ""
    # Of all lines.
    total_bytes: int = 0
    # Most of the total requires gradients, and has not been detached.
    has_graph: bool = False


class Calls(Struct):
    """The last call of a model, and that model's calls since the last backward pass or change of mode."""

    earlier: int = 0
    # The largest of their first tensors, and that of the last call.
    earlier_shape: str = ""
    last_shape: str = ""
    with_grad: bool = False


class Footprint(Struct):
    parameter_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_state_bytes: int = 0
    # The parameters that need gradients.
    trainable_bytes: int = 0


class Memory(Struct):
    parameter_bytes: int
    gradient_bytes: int
    optimizer_state_bytes: int
    activation_bytes: int
    peak_bytes: int
    peak_op: str
    peak_module: str
    # As in `cpu` or `cuda:0`. The peak is of the allocations that were recorded there.
    peak_device: str = ""


class FailedAllocation(Struct):
    """With the state of its device at that moment. The sizes after the first are 0 if they are unknown."""

    device: str
    requested_bytes: int = 0
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    free_bytes: int = 0
    capacity_bytes: int = 0


class HostMemory(Struct):
    """The process's own memory, without the pages of files."""

    resident_bytes: int = 0
    peak_bytes: int = 0
    # Allocated, whether or not it has been touched: now, and when the first step ran.
    mapped_bytes: int = 0
    first_mapped_bytes: int = 0
    # The most that its children have held and not shared. The exporter adds this.
    children_bytes: int = 0


def highest(peaks: Iterable[Peak]) -> dict[str, Peak]:
    """By device."""
    return {peak.device: peak for peak in sorted(peaks, key=lambda each: each.bytes)}


@functools.lru_cache(maxsize=256)
def elements_in(shape: str) -> int:
    """0 if it is unknown."""
    return int(math.prod(json.loads(shape))) if shape else 0


def batch_of(shape: str) -> int:
    return int(json.loads(shape)[0]) if shape else 0
