"""What a job tells its exporter, beside its totals. The job imports this, so it uses no library."""

from typing import Any, TypedDict

# The first process sends this to its children's exporter as it stops, and waits for the connection to close.
FINISH = b"finish"


class Job(TypedDict):
    """What a process says of itself."""

    # The fields of an `Identity`.
    identity: dict[str, Any]
    dir: str
    # It may hold a password.
    upload: str
    library_path: list[str]
    # Of its control group, when it started.
    oom_kills: int
    ended_normally: bool
    # Of a forked child that records because its parent does: the process that waits for its exporter.
    # Otherwise 0.
    root_pid: int
    # How often `otelprof.summary()` has asked the exporter for the tables.
    table_requests: int


class Position(TypedDict):
    """Where the job's own threads last were."""

    step_name: str
    number: int
    phase: str
    in_step: bool
    trains: bool
    waits_for_task: bool
    # The job has said so, just before `exec` or a forked child's `os._exit(0)`.
    has_finished: bool
    # From when a step last began or ended, until the process was last seen alive.
    idle_ns: int
    usual_gap_ns: int


class Chunk(TypedDict):
    """Some of a trace's encoded spans."""

    trace_id: str
    # These three are the step's.
    span_id: str
    number: int
    name: str
    has_parent: bool
    # It is from a recorded profile.
    recorded: bool
    first: bool
    spans: int
    # The step's label, duration and end in nanoseconds, whether it was slow, and its times to the first token
    # and for each further one.
    exemplar: tuple[str, int, int, bool, int | None, int | None] | None
