"""Compares the steps of two runs, and says what accounts for the difference."""

from collections.abc import Callable, Iterator, Mapping

from otelprof.analysis.compare import noise
from otelprof.analysis.compare.schema import Comparison, Difference, Interval, Measure, Part
from otelprof.analysis.detectors import memory
from otelprof.analysis.summary import ranks
from otelprof.analysis.summary.steps import device_idle, padding_share
from otelprof.analysis.wording import duration, format_bytes
from otelprof.tables.groupings import UsualStep
from otelprof.tables.process import Process
from otelprof.tables.rows import Row, per_step, total, without_pauses
from otelprof.tables.run import NoRun, Run

_TOP = 20
_TOP_LINES = 8
# The first steps are recorded in depth, and warm caches up.
_WARM_UP_STEPS = 3
_STEPS_TO_COMPARE_HOSTS = 20
_SAME_WITHIN = 0.04
_SAME_COUNT_WITHIN = 0.15
# Where these differ, the same phase need not do the same work at the same speed.
_CHANGE_ALL_PHASES = {"torch", "device", "threads", "world size", "batch shape", "settings"}


class _Side:
    def __init__(self, run: Run, name: str) -> None:
        self.processes = [each for each in run.processes if name in each.steps]
        self.usual = [process.usual[name] for process in self.processes]
        self.step = UsualStep(name, self.processes)
        # Ranks take each step together, and the others only wait for the busiest.
        most = max(each.steps[name].steps for each in self.processes)
        whole = (each for each in self.processes if 2 * each.steps[name].steps > most)
        busiest = max(whole, key=lambda each: ranks.figures(each).own_ns_per_step, default=self.processes[0])
        rows = [row for row in busiest.tables.steps() if row.name == name and row.steps]
        rows = [row for row in rows if row.outcome not in ("failed", "untimed")]
        if not (rows := [row for row in rows if row.outcome != "start_up"] or rows):
            raise NoRun(f"run {run.first.run_id} has no {name} step after start-up")
        self.points = rows[_WARM_UP_STEPS * (len(rows) > 3 * _WARM_UP_STEPS) :]
        self.steps = sum(each.steps for each in self.points)
        self.sample = noise.Sample(self.points)
        idle = device_idle(self.usual)
        self.is_device_bound = idle is not None and 2 * sum(idle.values()) < self.sample.mean.time

    def phases(self) -> Mapping[str, float]:
        """The phases of usual steps stand in where single steps have none."""
        return self.sample.mean.phases or without_pauses(self.step.phases_ns)

    def functions(self) -> dict[str, float]:
        """From the samples of the steps that are compared. Recorded steps would add their own noise."""
        lines = (line for point in self.sample.kept for line in point.lines if not line.thread)
        return per_step(
            ({str(line.site.whole_function): line.time_ns} for line in lines),
            sum(row.steps for row in self.sample.kept),
        )

    def modules(self, with_host: bool) -> dict[str, float]:
        """On the host, without submodules, so that the one which changed comes before those around it."""
        modules = self.step.modules().items()
        return total({path: own.device_ns or (own.host_ns if with_host else 0)} for path, own in modules)

    def ops(self, with_host: bool) -> dict[str, float]:
        return total(
            {name: op.device_ns + (op.host_ns if with_host else 0)} for name, op in self.step.ops().items()
        )

    def kernels(self) -> dict[str, float]:
        return total({name: kernel.device_ns} for name, kernel in self.step.kernels().items())

    def facts(self) -> dict[str, str]:
        """What a release did not store is empty."""
        first = self.processes[0]
        return {
            "torch": first.torch_version,
            "otelprof": first.otelprof_version,
            "Python": first.python_version,
            "device": first.device_name or ("a GPU" if first.devices else "CPU" if first.threads else ""),
            "world size": str(first.world_size),
            "threads": str(first.threads or ""),
            "cores": f"{first.cores:g}" if first.cores else "",
            "batch shape": self.usual[0].input_shape,
            "DataLoader workers": str(first.loader_workers) if first.loader_workers is not None else "",
            "settings": ", ".join(first.costly_settings) or ("none" if first.threads else ""),
            "host": first.host,
        }

    def work_a_step(self, name: str) -> dict[str, float]:
        """Of all ranks together."""
        ranks_at_once = len({each.rank for each in self.processes})
        steps = sum(process.timed_steps(name) for process in self.processes) / ranks_at_once
        is_all = all(each.steps.keys() <= {name, "window"} for each in self.processes)
        work = total(each.timed_work or each.work for each in self.processes) if is_all and steps else {}
        found = {"steps": 1, **{unit: amount / steps for unit, amount in work.items()}}
        positions = sum(
            row.padding.positions / row.steps_with("padding") for row in self.usual if row.padding
        )
        # A count that matches the batches' sizes includes their padding.
        if positions and abs(found.get("tokens", 0) / positions - 1) < _SAME_COUNT_WITHIN:
            found["tokens"] *= 1 - (padding_share(self.usual) or 0)
        return found


def compare(base_run: Run, new_run: Run, name: str | None = None) -> Comparison:
    if "snapshot" in (base_run.first.source, new_run.first.source):
        return _of_snapshots(base_run, new_run)
    name = _step_name(base_run, new_run, name)
    base, new = _Side(base_run, name), _Side(new_run, name)
    facts = zip(base.facts().items(), new.facts().values(), strict=True)
    differences = [
        Difference(key, before, after)
        for (key, before), after in facts
        if before and after and before != after
    ]
    on_gpu = any(each.devices or each.device_memory for each in (*base.processes, *new.processes))
    may_compare_hosts = (
        not on_gpu
        and min(base.steps, new.steps) >= _STEPS_TO_COMPARE_HOSTS
        and _CHANGE_ALL_PHASES.isdisjoint(each.name for each in differences)
    )
    found = noise.estimate(base.sample, new.sample, may_compare_hosts)
    interval = found.interval if name != "window" else None
    before = max(base.sample.mean.time, 1)
    measured = new.sample.mean.time / before - 1
    factor = found.host_factor
    phases = parts_of(
        base.phases(),
        {key: time / (factor if key in found.scaled else 1) for key, time in new.phases().items()},
    )
    verdict = verdict_of(interval, measured - found.change)
    # A host that is ahead of its device spends its time in whichever op finds the queue full.
    with_host = not (base.is_device_bound or new.is_device_bound)
    return Comparison(
        verdict=verdict,
        title=title_of(name, verdict, found.change, interval, phases),
        change=found.change,
        interval=interval,
        base_ns=before,
        new_ns=before * (1 + found.change),
        measured_change=measured,
        host_change=factor - 1,
        step_name=name,
        base_run_id=base.processes[0].run_id,
        new_run_id=new.processes[0].run_id,
        base_steps=base.steps,
        new_steps=new.steps,
        throughput=list(
            _throughput(base.work_a_step(name), new.work_a_step(name), before, found.change, interval)
        ),
        peak_memory=list(_peak_memory(base, new)),
        phases=phases,
        functions=parts_of(base.functions(), new.functions(), factor),
        modules=parts_of(base.modules(with_host), new.modules(with_host), factor),
        ops=parts_of(base.ops(with_host), new.ops(with_host), factor),
        kernels=parts_of(base.kernels(), new.kernels()),
        differences=differences,
        notes=list(_notes(name, base, new, found)),
    )


def _of_snapshots(base: Run, new: Run) -> Comparison:
    """They have no steps, so only their peaks on a device are compared."""
    peaks = [next((each for each in memory.of_run(run) if each.device != "cpu"), None) for run in (base, new)]
    if not ((before := peaks[0]) and (after := peaks[1])):
        raise NoRun("the runs do not both have a peak of memory on a device")
    old, now = (
        total({str(each.site or "with no line"): each.bytes} for each in peak.holders)
        for peak in (before, after)
    )
    lines = sorted({**old, **now}, key=lambda site: -abs(now.get(site, 0) - old.get(site, 0)))
    sizes = [
        ("peak of tensors", before.bytes, after.bytes),
        *(
            (site, old.get(site, 0), now.get(site, 0))
            for site in lines[:_TOP_LINES]
            if old.get(site) != now.get(site)
        ),
    ]
    change = after.bytes / before.bytes - 1
    return Comparison(
        verdict="unclear",
        title=f"The peak of memory went from {format_bytes(before.bytes)} to "
        f"{format_bytes(after.bytes)}: {change:+.1%}.",
        base_run_id=base.first.run_id,
        new_run_id=new.first.run_id,
        peak_memory=[Measure(name, a, b, b / a - 1 if a else 1, None) for name, a, b in sizes],
        notes=["A snapshot has no steps, so their time is not compared."],
    )


def _step_name(base: Run, new: Run, chosen: str | None) -> str:
    before, after = (
        total(
            {name: sum(row.wall_ns for row in rows) + 1}
            for process in run.processes
            for name, rows in process.rows_by_name.items()
        )
        for run in (base, new)
    )
    shared = sorted((name for name in before if name in after), key=lambda name: name == "window")
    if chosen in shared or (chosen is None and shared):
        return chosen or shared[0]
    wanted = f"steps named {chosen!r}" if chosen else "steps of one name"
    raise NoRun(
        f"the runs do not both have {wanted}: the base has {list(before)}, and the new run {list(after)}"
    )


def parts_of(before: Mapping[str, float], after: Mapping[str, float], host_factor: float = 1) -> list[Part]:
    """If one run recorded none, nothing is known of the change."""
    names = {**before, **after} if before and after else {}
    parts = (Part(name, before.get(name, 0), after.get(name, 0) / host_factor) for name in names)
    return sorted(parts, key=lambda each: -abs(each.new_ns - each.base_ns))[:_TOP]


def verdict_of(interval: Interval | None, due_to_host: float) -> str:
    if interval is None:
        return "unclear"
    low, high = interval
    if low > 0 or high < 0:
        return "slower" if low > 0 else "faster"
    return "same" if max(-low, high, abs(due_to_host)) <= _SAME_WITHIN else "unclear"


def title_of(name: str, verdict: str, change: float, interval: Interval | None, phases: list[Part]) -> str:
    steps = "Steps" if name == "train" else f"{name} steps"
    within = f" ({interval[0]:+.1%} to {interval[1]:+.1%})" if interval else ""
    if verdict == "same":
        return f"{steps} take the same time: {change:+.1%}{within}."
    if verdict == "unclear":
        return f"It is unclear whether {name} steps changed: {change:+.1%}{within}."
    more = "more" if change > 0 else "less"
    most = next((each for each in phases if (each.new_ns - each.base_ns) * change > 0), None)
    size = duration(abs(most.new_ns - most.base_ns)) if most else ""
    where = f" The largest change is in {most.name}, at {size} {more} a step." if most else ""
    return f"{steps} are {verdict}: they take {abs(change):.1%} {more} time{within}.{where}"


def _throughput(
    before: Mapping[str, float],
    after: Mapping[str, float],
    step_ns: float,
    change: float,
    interval: Interval | None,
) -> Iterator[Measure]:
    for unit in (each for each in before if each in after):
        rate, more = before[unit] / step_ns * 1e9, after[unit] / before[unit]
        within = (more / (1 + interval[1]) - 1, more / max(1 + interval[0], 1e-9) - 1) if interval else None
        gain = more / max(1 + change, 1e-9)
        yield Measure(f"{unit} a second", rate, rate * gain, gain - 1, within)


def _peak_memory(base: _Side, new: _Side) -> Iterator[Measure]:
    """A peak is one reading. Its interval is how far memory moved in the second half of each run."""
    kinds: dict[str, tuple[Callable[[Process], int], Callable[[Row], int]]] = {
        "peak host memory": (lambda each: each.host_memory.peak_bytes, lambda point: point.resident_bytes),
        "peak device memory": (
            lambda each: max((own.peak_bytes for own in each.device_memory.values()), default=0),
            lambda point: point.device_bytes,
        ),
        # The name is a release's. It now covers the tensors that were there before the step.
        "peak of recorded allocations": (
            lambda each: max(
                ((device != "cpu", own.bytes) for device, own in memory.recorded(each).items()),
                default=(False, 0),
            )[1],
            lambda point: 0,
        ),
    }
    for name, (peak, reading) in kinds.items():
        before, after = (max(map(peak, side.processes)) for side in (base, new))
        if before and after:
            halves = (
                [reading(each) for each in side.points[len(side.points) // 2 :]] for side in (base, new)
            )
            moved = sum(max(half) - min(half) for half in halves) / before
            change = after / before - 1
            yield Measure(name, before, after, change, (change - moved, change + moved))


def _notes(name: str, base: _Side, new: _Side, found: noise.Estimate) -> Iterator[str]:
    times = [duration(side.sample.mean.time) for side in (base, new)]
    if name == "window":
        yield "The runs have only windows of time, whose length says little. Compare their ops."
    elif any(side.points[0].outcome == "start_up" for side in (base, new)):
        yield "One run has only its first step, which includes start-up. Record more steps."
    elif found.interval is None:
        yield "One step cannot show how much steps vary. Record more of them."
    if abs(found.host_factor - 1) > 0.02:
        yield (
            f"By the clock, steps went from {times[0]} to {times[1]}. Phases that do unrelated work took "
            f"{abs(found.host_factor - 1):.0%} {'more' if found.host_factor > 1 else 'less'} time alike, "
            "as when a host's speed changes. That is taken out of these figures."
        )
    if abs(found.host_waits) > 0.02:
        side = "new run" if found.host_waits > 0 else "base"
        waited = duration(abs(found.host_waits) * base.sample.mean.time)
        yield f"The {side} waited {waited} a step longer for its host. Run both on a quiet one."
    if any(paddings := [padding_share(side.usual) for side in (base, new)]):
        before, after = ("an unknown share" if each is None else f"{each:.0%}" for each in paddings)
        yield (
            f"Padding went from {before} to {after} of the batches. Where known, it does not count as tokens."
        )
    if not (base.sample.mean.phases and new.sample.mean.phases):
        yield "One run has the phases and ops of its steps only as sums."
