"""Each metric is defined once, for Prometheus and OTLP alike."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from otelprof._native import DURATION_BUCKETS_NS, STEP_COUNTERS
from otelprof.core.version import __version__
from otelprof.model.report import Exemplar, Report
from otelprof.model.totals import StepTotals

BUCKET_SECONDS = [bound / 1e9 for bound in DURATION_BUCKETS_NS]
STEP_DURATION = "otelprof_step_duration_seconds"
STEP_DURATION_HELP = "Time of a step, without start-up, evaluation and checkpoints."

Samples = Iterable[tuple[tuple[str, ...], float]]


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Literal["counter", "gauge"]
    labels: tuple[str, ...]
    help: str
    samples: Callable[[Report], Samples]


@dataclass(frozen=True)
class Histogram:
    step_name: str
    # One for each bound and one more; not cumulative.
    counts: list[int]
    sum_seconds: float
    exemplars: dict[int, Exemplar]


def step_durations(report: Report) -> Iterator[Histogram]:
    for name, totals in report.totals.steps.items():
        exemplars = {bucket: each for (label, bucket), each in report.exemplars.items() if label == name}
        yield Histogram(name, totals.buckets, totals.histogram_sum_ns / 1e9, exemplars)


def _per_step(values: Callable[[StepTotals], Iterable[tuple[str, float]]]) -> Callable[[Report], Samples]:
    return lambda report: [
        ((name, label), value)
        for name, totals in report.totals.steps.items()
        for label, value in values(totals)
    ]


def _single(value: Callable[[Report], float | None]) -> Callable[[Report], Samples]:
    return lambda report: [] if (found := value(report)) is None else [((), found)]


def _memory(figure: str, help: str) -> Metric:
    def samples(report: Report) -> Samples:
        known = report.totals.device_memory.items()
        return [
            ((device,), getattr(each, figure))
            for device, each in known
            if getattr(each, figure) or figure != "capacity_bytes"
        ]

    return Metric(f"otelprof_memory_{figure}", "gauge", ("device",), help, samples)


def _step_counter(key: str, name: str, help: str) -> Metric:
    def samples(report: Report) -> Samples:
        counted = (
            (step, each.counters[key]) for step, each in report.totals.steps.items() if key in each.counters
        )
        return [((step,), count / 1e9 if key.endswith("_ns") else count) for step, count in counted]

    return Metric(name, "counter", ("step_name",), help, samples)


METRICS = (
    *(_step_counter(*each) for each in STEP_COUNTERS),
    Metric(
        "otelprof_phase_seconds_total",
        "counter",
        ("step_name", "phase"),
        "Time in each phase. Phases never overlap, and add up to the steps' wall time.",
        _per_step(lambda totals: ((phase, time / 1e9) for phase, time in totals.phases_ns.items())),
    ),
    Metric(
        "otelprof_slow_steps_total",
        "counter",
        ("step_name", "cause"),
        "Steps that took much longer than usual.",
        _per_step(lambda totals: totals.slow.items()),
    ),
    Metric(
        "otelprof_step_number",
        "gauge",
        (),
        "Number of the last step that ended.",
        _single(lambda report: report.totals.last_number if report.totals.steps else None),
    ),
    Metric(
        "otelprof_last_step_timestamp_seconds",
        "gauge",
        (),
        "When the last step ended.",
        _single(lambda report: report.totals.last_step_unix_ns / 1e9 or None),
    ),
    Metric(
        "otelprof_last_activity_timestamp_seconds",
        "gauge",
        (),
        "When the job was last seen to run an op or a range.",
        _single(lambda report: report.totals.last_activity_unix_ns / 1e9 or None),
    ),
    Metric(
        "otelprof_paused",
        "gauge",
        ("phase",),
        "1 while an open step is evaluating, saving a checkpoint or compiling.",
        lambda report: [((p,), float(report.totals.pause == p)) for p in ("eval", "checkpoint", "compile")],
    ),
    Metric(
        "otelprof_stalled",
        "gauge",
        (),
        "1 while an open step is stalled.",
        _single(lambda report: int(report.totals.stalled)),
    ),
    Metric(
        "otelprof_finished",
        "gauge",
        (),
        "1 in the last push of a process that stopped with no exception.",
        _single(lambda report: int(report.ended_normally)),
    ),
    Metric(
        "otelprof_work_total",
        "counter",
        ("unit",),
        "Work done, from otelprof.count().",
        lambda report: [((unit,), amount) for unit, amount in report.totals.work.items()],
    ),
    Metric(
        "otelprof_compilations_total",
        "counter",
        (),
        "Compilations by torch.compile.",
        _single(lambda report: report.totals.compilations),
    ),
    Metric(
        "otelprof_stalls_total",
        "counter",
        (),
        "Times that an open step showed no activity for stall_after.",
        _single(lambda report: report.totals.stalls),
    ),
    Metric(
        "otelprof_sampled_steps_total",
        "counter",
        ("step_name", "level"),
        "Steps whose ops were all recorded. Divide the other sampled series by this.",
        _per_step(lambda totals: ((level, totals.sampled[level]) for level in ("ops", "deep"))),
    ),
    Metric(
        "otelprof_sampled_op_calls_total",
        "counter",
        ("step_name", "op"),
        "Calls of each op in sampled steps.",
        _per_step(lambda totals: ((op, total.calls) for op, total in totals.ops.items())),
    ),
    Metric(
        "otelprof_sampled_op_self_seconds_total",
        "counter",
        ("step_name", "op"),
        "Host time of each op in sampled steps, without that of the ops it calls.",
        _per_step(lambda totals: ((op, total.self_ns / 1e9) for op, total in totals.ops.items())),
    ),
    Metric(
        "otelprof_sampled_op_gpu_seconds_total",
        "counter",
        ("step_name", "op"),
        "Time of the GPU work that each op launched itself, in sampled steps.",
        _per_step(lambda totals: ((op, t.gpu_ns / 1e9) for op, t in totals.ops.items() if t.gpu_ns)),
    ),
    Metric(
        "otelprof_sampled_kernel_calls_total",
        "counter",
        ("step_name", "kernel"),
        "Runs of each kernel in sampled steps.",
        _per_step(lambda totals: ((name, total.calls) for name, total in totals.kernels.items())),
    ),
    Metric(
        "otelprof_sampled_kernel_seconds_total",
        "counter",
        ("step_name", "kernel"),
        "Time of each kernel in sampled steps.",
        _per_step(lambda totals: ((name, total.gpu_ns / 1e9) for name, total in totals.kernels.items())),
    ),
    Metric(
        "otelprof_gpu_busy_seconds_total",
        "counter",
        ("device",),
        "Time in which a kernel, copy or set ran. Divide by the observed time for utilisation.",
        lambda report: [((name,), each.busy_ns / 1e9) for name, each in report.totals.devices.items()],
    ),
    Metric(
        "otelprof_gpu_observed_seconds_total",
        "counter",
        ("device",),
        "Time for which the device's work was recorded.",
        lambda report: [((name,), each.observed_ns / 1e9) for name, each in report.totals.devices.items()],
    ),
    _memory("allocated_bytes", "Device memory that tensors hold."),
    _memory("reserved_bytes", "Device memory that torch's allocator holds."),
    _memory("peak_bytes", "The most that tensors have held, by torch's own count."),
    _memory("capacity_bytes", "All of the device's memory."),
    Metric(
        "otelprof_out_of_memory_total",
        "counter",
        ("device",),
        "Allocations that failed.",
        lambda report: [
            ((device,), report.totals.out_of_memory.get(device, 0))
            for device in {"cpu": 0, **report.totals.device_memory, **report.totals.out_of_memory}
        ],
    ),
    Metric(
        "otelprof_overhead_seconds_total",
        "counter",
        (),
        "Estimated time that otelprof has cost the job.",
        _single(lambda report: report.totals.overhead_ns / 1e9),
    ),
    Metric(
        "otelprof_exported_spans_total",
        "counter",
        (),
        "Spans that their destination accepted.",
        _single(lambda report: report.exported_spans),
    ),
    Metric(
        "otelprof_dropped_total",
        "counter",
        ("what", "reason"),
        "Everything that was lost, and why.",
        # One series is always there, so that `increase` has something to start from.
        lambda report: {("spans", "queue_full"): 0, **report.dropped}.items(),
    ),
    Metric(
        "otelprof_info",
        "gauge",
        ("run_id", "version", "torch_version", "world_size"),
        "The run that this process belongs to.",
        lambda report: [
            ((who.run_id, __version__, who.torch_version, str(who.world_size)), 1)
            for who in [report.identity]
        ],
    ),
)
