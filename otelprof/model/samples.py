"""Single steps from all over a run. Every rank picks the same ones, so that ranks can be joined on them."""

from collections.abc import Iterable

from msgspec import Struct

from otelprof.model.collectives import Sums
from otelprof.model.rows import UNTIMED, Row

# Thousands of ranks' samples are read at once, so their size is counted in numbers.
_MAX_NUMBERS = 4000
_LEAST_SAMPLES = 48
_RECENT = 16
_MAX_NAMES = 4
_GOLDEN_RATIO = 0x9E3779B9


class Sample(Struct, array_like=True, gc=False):
    number: int
    # Without the time in collectives, which is the next.
    own_ns: int
    waiting_ns: int
    # These three are parts of its own time.
    host_ns: int = 0
    gc_ns: int = 0
    data_ns: int = 0
    # Of its inputs.
    size: int = 0
    collectives: list[Sums] = []


class Sampled(Struct):
    # One step in two to the power of this is kept, and the last few.
    halvings: int = 0
    samples: list[Sample] = []

    def add(self, sample: Sample) -> None:
        self.samples.append(sample)
        if len(self.samples) > _RECENT and not self._is_picked(self.samples[-_RECENT - 1]):
            del self.samples[-_RECENT - 1]
        elif len(self.samples) > _LEAST_SAMPLES and self._numbers() > _MAX_NUMBERS:
            self.halvings += 1
            older = list(filter(self._is_picked, self.samples[:-_RECENT]))
            # A job may give all its steps one number.
            self.samples[:-_RECENT] = older[:: 2 if len(older) + _RECENT == len(self.samples) else 1]

    def _is_picked(self, sample: Sample) -> bool:
        """This spreads them evenly, and cannot line up with the job's periodic work."""
        return sample.number * _GOLDEN_RATIO % 2**32 < 2**32 >> self.halvings

    def _numbers(self) -> int:
        return len(self.samples) * (7 + sum(6 + len(each.times_ns) for each in self.samples[-1].collectives))


def add_samples(by_name: dict[str, Sampled], rows: Iterable[Row]) -> dict[str, Sampled]:
    for row in rows:
        has_room = row.name in by_name or len(by_name) < _MAX_NAMES
        if has_room and row.name != "window" and row.outcome not in UNTIMED and row.steps == 1:
            waiting, gc, data = (row.phases_ns.get(each, 0) for each in ("collective", "gc", "data"))
            # The host's waits are spread evenly over a step, and cost nothing while it waits for others.
            host = row.waited_ns * (row.time_ns - waiting) // max(row.time_ns, 1)
            by_name.setdefault(row.name, Sampled()).add(
                Sample(
                    row.number,
                    row.time_ns - waiting,
                    waiting,
                    host,
                    gc,
                    data,
                    round(row.size),
                    row.collectives,
                )
            )
    return by_name
