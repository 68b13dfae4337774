"""Where the time of a usual step goes, from its ops. Every time is that of one step."""

from msgspec import Struct


class LineCost(Struct):
    """Backward work is charged to the forward line that caused it."""

    site: str
    # The line that this has called in a library other than torch, if any.
    library_site: str
    # Its costliest module and op. A layer's number is `*`.
    module: str
    op: str
    forward_ns: float
    backward_ns: float


class OpFloor(Struct):
    """The calls of one op that have the same shapes and types."""

    op: str
    shapes: str
    dtypes: str
    # Of the costliest of them: the op or backward node that called it, and the line.
    caller: str
    site: str
    calls: float
    time_ns: float
    # The least that its FLOPs and bytes could take.
    floor_ns: float
    # `compute`, `memory` or `launches`.
    bound: str


class Costs(Struct):
    # The recorded steps on which this rests.
    steps: int
    # `host`, `kernels`, or `shapes` where a GPU's time in each phase was divided by the ops' floors.
    timed_by: str
    # Both have the largest first: by time, and by time above the floor.
    lines: list[LineCost]
    floors: list[OpFloor]
    # They add up to a usual step: `floor`, `above_floor`, `other_ops`, `launches` and `outside_ops`.
    parts_ns: dict[str, float]
    # For each of the costliest ops, what calls it most.
    callers: dict[str, str]
