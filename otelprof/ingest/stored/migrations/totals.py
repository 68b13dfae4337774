"""Formats 1 to 3 summed a run's steps up in totals. These become its overall rows."""

from collections.abc import Iterator

from msgspec import Struct

from otelprof.tables.process import NamedCost, Process, StepFacts, UnplacedTables
from otelprof.tables.rows import PAUSES, Line, Padding, Row, WorkerLine, total, without_pauses
from otelprof.tables.site import Site


class _Op(Struct):
    calls: int
    self_ns: int
    gpu_ns: int


class _Module(Struct):
    class_name: str
    forward_ns: int
    backward_ns: int
    self_ns: int
    gpu_ns: int
    activation_bytes: int


class _Kind(Struct):
    steps: int
    phases_ns: dict[str, int]
    optimizers: int = 0
    backward_passes: int = 0
    no_grad_passes: int = 0
    inference: str = ""


class _WorkerLine(Struct):
    inner: Site
    running: int
    blocked: int


class _Usual(Struct):
    steps: int
    phases_ns: dict[str, int]
    ranges: dict[str, _Op] = {}
    kinds: list[_Kind] = []
    sampled: int = 0
    ops: dict[str, _Op] = {}
    kernels: dict[str, _Op] = {}
    deep: int = 0
    flops: int = 0
    modules: dict[str, _Module] = {}
    lines: list[Line] = []
    with_kernels: int = 0
    deep_with_kernels: int = 0
    timed_on_device: int = 0
    gpu_phases_ns: dict[str, int] = {}
    timed_device: str = ""
    paced_by_device: int = 0
    host_bound_ns: dict[str, int] = {}
    input_shape: str = ""
    padding: Padding | None = None
    with_tokens: int = 0
    worker_lines: dict[Site, _WorkerLine] = {}


class Steps(Struct):
    steps: int
    buckets: list[int]
    histogram_sum_ns: int
    phases_ns: dict[str, int]
    start_up_ns: dict[str, int]
    slow: dict[str, int]
    sampled: dict[str, int]
    ops: dict[str, _Op]
    kernels: dict[str, _Op]
    # The first step number of each point, and its longest step.
    timeline: list[tuple[int, int]]
    # Format 1 lacks these two, and format 2 the rest.
    times_ns: list[tuple[int, int]] = []
    usual: _Usual | None = None
    lost_ns: dict[str, int] = {}
    # The early steps whose rows were written before they could be judged, with their outcomes.
    rejudged: list[tuple[int, str]] = []


class Summary(Struct):
    steps: dict[str, Steps]
    bucket_bounds_ns: list[int]
    last_number: int
    host_waits_ns: dict[str, int] = {}


def add_as_rows(old: Summary, process: Process) -> None:
    for name, steps in old.steps.items():
        if len(steps.buckets) != len(old.bucket_bounds_ns) + 1:
            raise ValueError("its histogram does not match its bounds")
        _add_facts(steps, old.bucket_bounds_ns, process.steps[name])
        first = steps.timeline[0][0] if steps.timeline else 1
        for row in _rows(name, steps, process):
            row.number, row.last = (
                (first - 1, None) if row.outcome == "start_up" else (first, old.last_number)
            )
            row.counts = row.counts | {phase: row.steps for phase in PAUSES if phase in row.phases_ns}
            process.overall.append(row)
    _mark_shared_time(process)
    # Waits for the host were summed over all names and outcomes, so they are spread by time.
    timed = [row for row in process.overall if row.is_timed]
    whole = max(sum(row.time_ns for row in timed), 1)
    for row in timed:
        row.waits_ns = _scaled(old.host_waits_ns, row.time_ns / whole)


def _mark_shared_time(process: Process) -> None:
    """Windows overlapped other steps. The clock's parts of the run show by how much."""
    in_steps = sum(process.run_ns.get(part, 0) for part in ("steps", *PAUSES))
    rows = [row for row in process.overall if row.outcome != "start_up"]
    shared = sum(row.wall_ns for row in rows) - in_steps if in_steps else 0
    for row in (row for row in rows if row.name == "window"):
        row.shared_ns = min(max(shared, 0), row.wall_ns)
        shared -= row.shared_ns


def _scaled(times: dict[str, int], factor: float) -> dict[str, int]:
    return total([{key: round(time * factor) for key, time in times.items()}])


def _less(times: dict[str, int], *parts: dict[str, int]) -> dict[str, int]:
    return total([times, *({key: -time for key, time in part.items()} for part in parts)])


def _row(name: str, outcome: str, steps: int, phases: dict[str, int]) -> Row:
    time = sum(without_pauses(phases).values())
    return Row(0, name, 0, time, outcome, steps=steps, phases_ns=total([phases]))


def _rows(name: str, steps: Steps, process: Process) -> Iterator[Row]:
    timed, has_start_up = sum(steps.buckets), any(steps.start_up_ns.values())
    if has_start_up:
        yield _row(name, "start_up", 1, steps.start_up_ns)
    after_start_up = _less(steps.phases_ns, steps.start_up_ns)
    slow = total([steps.slow])
    excess = {cause: _excess_ns(name, cause, steps, process) for cause in slow}
    usual = steps.usual or _usual_of_format_1(after_start_up, timed, slow, excess)
    yield from _usual_rows(name, usual)

    # The phases of the other steps were summed together, so each outcome gets its share of them.
    others = _less(after_start_up, usual.phases_ns)
    counts = total(
        [
            slow,
            {
                "warm_up": timed - usual.steps - sum(slow.values()),
                "failed": steps.steps - timed - has_start_up,
            },
        ]
    )
    usual_ns = max(sum(usual.phases_ns.values()) / max(usual.steps, 1), 1)
    weights = {outcome: count * usual_ns + excess.get(outcome, 0) for outcome, count in counts.items()}
    for outcome, count in counts.items():
        row = _row(name, outcome, count, _scaled(others, weights[outcome] / max(sum(weights.values()), 1)))
        row.excess_ns = excess.get(outcome, 0)
        yield row


def _excess_ns(name: str, cause: str, steps: Steps, process: Process) -> int:
    """Before format 3 only the listed steps had theirs, so each other is taken to be as small as any."""
    listed = [
        incident.duration_ns - incident.usual_ns
        for incident in process.incidents
        if (incident.kind, incident.step_name, incident.cause) == ("slow", name, cause)
    ]
    unlisted = max(steps.slow[cause] - len(listed), 0)
    return steps.lost_ns.get(cause, sum(listed) + unlisted * min(listed, default=0))


def _usual_of_format_1(
    phases: dict[str, int], timed: int, slow: dict[str, int], excess: dict[str, int]
) -> _Usual:
    """Format 1 summed slow steps too. Their excess is taken out of the phase that their cause names."""
    for cause, time in excess.items():
        phase = cause if cause in phases else max(phases, key=phases.__getitem__, default="")
        phases = _less(phases, {phase: time})
    steps = max(timed - sum(slow.values()), 0)
    return _Usual(steps, _scaled(phases, steps / max(timed, 1)))


def _usual_rows(name: str, usual: _Usual) -> list[Row]:
    """One for each kind, the commonest first. That one also has what was summed over all kinds."""
    if not usual.steps:
        return []
    kinds = sorted(usual.kinds, key=lambda kind: -kind.steps) or [_Kind(usual.steps, usual.phases_ns)]
    kinds[0].steps = usual.steps - sum(kind.steps for kind in kinds[1:])
    kinds[0].phases_ns = _less(usual.phases_ns, *(kind.phases_ns for kind in kinds[1:]))
    rows = []
    for kind in kinds:
        row = _row(name, "", kind.steps, kind.phases_ns)
        row.kind = (2 ** min(max(kind.optimizers, 0), 32) - 1, kind.backward_passes, kind.no_grad_passes)
        row.backward_passes = kind.steps * kind.backward_passes
        row.no_grad_passes = kind.steps * kind.no_grad_passes
        row.model, row.timed_device = kind.inference, usual.timed_device
        row.lines = [_part_of_line(line, kind.phases_ns, usual.phases_ns) for line in usual.lines]
        # A summary that names no device has whole phases as idle.
        paced = usual.paced_by_device if usual.timed_device else usual.timed_on_device
        row.paced_steps = round(paced * kind.steps / usual.steps)
        row.device_idle_ns = _scaled(usual.host_bound_ns, kind.steps / usual.steps)
        rows.append(row)
    first = rows[0]
    first.ranges = {key: (each.calls, each.self_ns) for key, each in usual.ranges.items()}
    first.worker_lines = [
        WorkerLine(site, each.inner, each.running, each.blocked) for site, each in usual.worker_lines.items()
    ]
    first.ops_ns = total([{op: each.self_ns + each.gpu_ns for op, each in usual.ops.items()}])
    first.device_phases_ns, first.input_shape = total([usual.gpu_phases_ns]), usual.input_shape
    first.padding = usual.padding if usual.with_tokens else None
    first.counts = {
        "ops": usual.sampled,
        "padding": usual.with_tokens,
        "device_phases": usual.timed_on_device,
    }
    return rows


def _part_of_line(line: Line, of_kind: dict[str, int], of_all: dict[str, int]) -> Line:
    share = of_kind.get(line.phase, 0) / max(of_all.get(line.phase, 0), 1)
    return Line(line.site, line.inner, line.thread, line.phase, line.in_model, round(share * line.time_ns))


def _add_facts(steps: Steps, bounds: list[int], facts: StepFacts) -> None:
    facts.longest_ns = max((time for _, time in steps.timeline), default=0)
    facts.first_number = steps.timeline[0][0] if steps.timeline else None
    if not steps.times_ns:
        # Format 1 has only the histogram, whose buckets are at most 20 % wide.
        middles = [
            (lower + upper) // 2 for lower, upper in zip([0, *bounds], [*bounds, *bounds[-1:]], strict=False)
        ]
        facts.times_ns = [(time, count) for time, count in zip(middles, steps.buckets, strict=False) if count]
    usual = steps.usual
    if usual is None or not usual.steps:
        usual = _Usual(0, {}, sampled=sum(steps.sampled.values()), ops=steps.ops, kernels=steps.kernels)
    facts.unplaced = _unplaced(usual)


def _unplaced(usual: _Usual) -> UnplacedTables:
    sampled, deep = max(usual.sampled, 1), max(usual.deep, 1)
    with_kernels = usual.with_kernels or sampled
    return UnplacedTables(
        steps=usual.sampled,
        flops_per_step=usual.flops / deep,
        ops={
            name: NamedCost(op.calls / sampled, op.self_ns / sampled, op.gpu_ns / with_kernels)
            for name, op in usual.ops.items()
        },
        kernels={
            name: NamedCost(kernel.calls / with_kernels, 0, kernel.gpu_ns / with_kernels)
            for name, kernel in usual.kernels.items()
        },
        modules={
            path: NamedCost(
                host_ns=max(module.self_ns, 0) / deep,
                device_ns=module.gpu_ns / (usual.deep_with_kernels or deep),
                forward_ns=module.forward_ns / deep,
                backward_ns=module.backward_ns / deep,
                class_name=module.class_name,
                activation_bytes=max(module.activation_bytes, 0) // deep,
            )
            for path, module in usual.modules.items()
        },
    )
