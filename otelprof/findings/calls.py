"""The ops of a few recorded steps, as the calls of one step."""

import functools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from msgspec import structs

from otelprof.model.rows import PAUSES, OpRow

Shape = tuple[int, ...]
_Key = TypeVar("_Key", bound=Hashable)

MAX_STEPS = 4
_PRODUCT = re.compile(r"aten::((add|b|badd|baddb)?mm$|convolution|_scaled_dot_product_)")
_WIDTHS = {"double": 64, "float": 32, "c10::Half": 16, "c10::BFloat16": 16}
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


@functools.lru_cache(maxsize=4096)
def _tensors(shapes: str, dtypes: str) -> tuple[tuple[Shape, str], ...]:
    try:
        pairs = zip(json.loads(shapes), dtypes.strip("[]").split(", "), strict=True)
        return tuple((tuple(shape), dtype) for shape, dtype in pairs if shape and isinstance(shape[0], int))
    except (ValueError, TypeError):
        # Shapes that are unknown or were cut are not JSON.
        return ()


@dataclass(eq=False)
class Call:
    """Rows that differ only in their step, or in the number of their layer. The figures are for a step."""

    row: OpRow
    module: str
    calls: float = 0
    # Those that Python or autograd made, and all that its times cover.
    outer_calls: float = 0
    charged_calls: float = 0
    flops: float = 0
    bytes: float = 0
    host_ns: float = 0
    device_ns: float = 0
    # How often the loop around it goes round, within one call of its module.
    turns: float = 1
    # In a usual step: the time of its arithmetic and its memory traffic, and the host's time to start that.
    work: float = 0
    launch: float = 0

    @property
    def line(self) -> str:
        return self.row.line

    @functools.cached_property
    def shapes(self) -> list[Shape]:
        """Of its tensors that have dimensions."""
        return [shape for shape, _ in _tensors(self.row.shapes, self.row.dtypes)]

    @functools.cached_property
    def width(self) -> int:
        """In bits, of a product's first tensor or of another op's widest. It is 0 if that is no float."""
        types = [dtype for _, dtype in _tensors(self.row.shapes, self.row.dtypes)]
        # Attention in 16 bits also takes statistics, and perhaps a mask, in float32.
        types = types[:1] if self.is_product else types
        return max((_WIDTHS.get(each, 8 * ("Float8" in each)) for each in types), default=0)

    @functools.cached_property
    def is_product(self) -> bool:
        return self.flops > 0 and bool(_PRODUCT.match(self.row.op))

    @property
    def is_backward(self) -> bool:
        return bool(self.row.backward_node)

    @property
    def is_on_one_device(self) -> bool:
        """None of its tensors is on the host."""
        return self.row.devices not in ("", "cpu") and " " not in self.row.devices

    def at_users_line(self) -> "Call":
        """For a change that is made where the library is called, and not inside it."""
        return Call(structs.replace(self.row, library_site="") if self.row.site else self.row, "")

    def has_tensor_like(self, shape: Shape) -> bool:
        """One of as many elements with the same last dimension, whether or not it is transposed."""
        return any(shape[-1] in own[-2:] and math.prod(own) == math.prod(shape) for own in self.shapes)


def grouped(calls: Iterable[Call], key: Callable[[Call], _Key]) -> dict[_Key, list[Call]]:
    groups = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    return groups


def recorded_steps(rows: Iterable[OpRow], left_out: Sequence[int]) -> list[list[OpRow]]:
    """The latest usual steps that did not compile. If there are none, the latest of any kind."""
    steps: dict[int, list[OpRow]] = defaultdict(list)
    for row in rows:
        steps[row.number].append(row)
    usual = [
        own
        for number, own in steps.items()
        if not own[0].outcome and number not in left_out and all(row.phase != "compile" for row in own)
    ]
    latest = usual[-MAX_STEPS:] or list(steps.values())[-1:]
    # A capture gives only some steps their kernels, and the others would dilute those times.
    return [own for own in latest if any(row.device_ns for row in own)] or latest


def merged(steps: list[list[OpRow]]) -> list[Call]:
    calls: dict[tuple[str, ...], Call] = {}
    loops: dict[tuple[str, str], int] = defaultdict(int)
    patterns = functools.cache(functools.partial(_LAYER_NUMBER.sub, "*"))
    for rows in steps:
        repeats: Counter[tuple[str, str, str]] = Counter()
        for row in (row for row in rows if row.charged_calls and row.phase not in PAUSES):
            module = patterns(row.module)
            key = row.op, row.caller, row.shapes, row.dtypes, row.devices, row.phase, row.backward_node
            place = module, row.site, row.library_site, row.range, row.unused_gradients
            call = calls.get(key + place) or calls.setdefault(key + place, Call(row, module))
            call.calls += row.calls / len(steps)
            call.outer_calls += row.outer_calls / len(steps)
            call.charged_calls += row.charged_calls / len(steps)
            call.flops += row.flops / len(steps)
            call.bytes += row.bytes / len(steps)
            call.host_ns += row.charged_host_ns / len(steps)
            call.device_ns += row.charged_device_ns / len(steps)
            if call.line and not row.backward_node:
                repeats[call.line, row.module, row.op] += row.outer_calls
        for (line, module, _), count in repeats.items():
            loops[line, patterns(module)] = max(loops[line, patterns(module)], count)
    for call in calls.values():
        call.turns = max(loops.get((call.line, call.module), 1), 1)
    return list(calls.values())
