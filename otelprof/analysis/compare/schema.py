"""How one run's steps differ from another's. `otelprof compare --json` prints a `Comparison` as it is."""

from msgspec import Struct

Interval = tuple[float, float]


class Part(Struct):
    """Its time in one step."""

    name: str
    base_ns: float
    new_ns: float


class Measure(Struct):
    name: str
    base: float
    new: float
    change: float
    interval: Interval | None


class Difference(Struct):
    name: str
    base: str
    new: str


class Comparison(Struct, kw_only=True):
    # `slower`, `faster`, `same` or `unclear`.
    verdict: str
    title: str
    # The new run's times, here and below, are what they would be with the base's speed of host.
    change: float = 0
    # There is none for a single step.
    interval: Interval | None = None
    base_ns: float = 0
    new_ns: float = 0
    # The change as the clock showed it, and how much longer the same work took on the new run's host.
    measured_change: float = 0
    host_change: float = 0
    step_name: str = ""
    base_run_id: str
    new_run_id: str
    # Those that were compared. Snapshots have none.
    base_steps: int = 0
    new_steps: int = 0
    throughput: list[Measure] = []
    peak_memory: list[Measure]
    # The largest change comes first.
    phases: list[Part] = []
    functions: list[Part] = []
    modules: list[Part] = []
    ops: list[Part] = []
    kernels: list[Part] = []
    differences: list[Difference] = []
    notes: list[str]
