"""What a process has counted, as `native/session/messages.cpp` writes it.

Every field has a default, so a summary that was stored before a field existed still opens.
"""

from msgspec import Struct


class OpTotal(Struct):
    calls: int = 0
    self_ns: int = 0
    gpu_ns: int = 0


class Device(Struct):
    busy_ns: int = 0
    observed_ns: int = 0


class DeviceMemory(Struct):
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    peak_bytes: int = 0
    # 0 if unknown.
    capacity_bytes: int = 0


class Memory(Struct):
    parameter_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_state_bytes: int = 0
    activation_bytes: int = 0
    peak_bytes: int = 0
    peak_op: str = ""
    peak_module: str = ""


class StepTotals(Struct):
    steps: int = 0
    buckets: list[int] = []
    histogram_sum_ns: int = 0
    phases_ns: dict[str, int] = {}
    start_up_ns: dict[str, int] = {}
    # By cause.
    slow: dict[str, int] = {}
    # By level, the steps whose ops were all recorded.
    sampled: dict[str, int] = {}
    ops: dict[str, OpTotal] = {}
    kernels: dict[str, OpTotal] = {}
    # See `native/totals/counters.h`.
    counters: dict[str, int] = {}
    # Of the latest deep step.
    memory: Memory | None = None
    # The first step number of each point, and its longest step.
    timeline: list[tuple[int, int]] = []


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


class Totals(Struct):
    steps: dict[str, StepTotals] = {}
    incidents: list[Incident] = []
    # What was lost, why, and how many.
    dropped: list[tuple[str, str, int]] = []
    devices: dict[str, Device] = {}
    device_memory: dict[str, DeviceMemory] = {}
    out_of_memory: dict[str, int] = {}
    work: dict[str, float] = {}
    last_number: int = 0
    last_step_unix_ns: int = 0
    last_activity_unix_ns: int = 0
    pause: str = ""
    stalled: bool = False
    compilations: int = 0
    stalls: int = 0
    overhead_ns: int = 0
    # Why recording ended early, if it did.
    fault: str = ""
