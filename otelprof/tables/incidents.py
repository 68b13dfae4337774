"""Steps that went wrong, and the one that is still open."""

from msgspec import Struct

from otelprof.tables.memory import Calls, FailedAllocation, Footprint, Peak
from otelprof.tables.site import NO_SITE, Site


class OpenStep(Struct):
    name: str
    number: int
    site: Site
    # The exception for which an `except` or `finally` block is running.
    handling: str
    waits_for_ranks: bool


class StuckWorker(Struct):
    """A `DataLoader`'s worker for which a stalled step waited."""

    is_running: bool
    is_forked: bool
    # The user's innermost line, or that of a library's dataset or transform.
    site: Site
    # Innermost first.
    frames: list[Site]


class Incident(Struct):
    """A step that was slow, failed or stalled, or in which the process died."""

    kind: str = "slow"
    step_name: str = ""
    number: int = 0
    end_unix_ns: int = 0
    duration_ns: int = 0
    usual_ns: int = 0
    collective_ns: int = 0
    cause: str = "unknown"
    explanation: str = ""
    trace_id: str = ""
    has_parent: bool = False
    advice: str = ""
    # The line that was slow, that raised, or at which it is stuck.
    site: Site = NO_SITE
    # Its `DataLoader` had run out, and no model had been called since.
    out_of_batches: bool = False
    # It stalled after its thread had left the loop that trains.
    after_loop: bool = False
    # One for each line at which workers were.
    workers: list[StuckWorker] = []
    memory: FailedAllocation | None = None
    # The kind of its cause, and the op or kernel.
    detail: str = ""
    blamed: str = ""
    error_type: str = ""
    signal: str = ""
    waits_for_ranks: bool = False
    # The exception for which an `except` or `finally` block was running when it stalled.
    handling: str = ""
    # In which the process died, or the step ran out of memory.
    phase: str = ""
    # Of such a step: what the device held as it began, its model, its input, and its peaks if it was deep.
    held_before_bytes: int = 0
    footprint: Footprint | None = None
    input_shape: str = ""
    peaks: list[Peak] = []
    calls: Calls | None = None
    # The line that asked for the memory, if that is in a library other than torch.
    library_site: Site = NO_SITE

    @property
    def interval(self) -> tuple[int, int] | None:
        return (self.end_unix_ns - self.duration_ns, self.end_unix_ns) if self.trace_id else None
