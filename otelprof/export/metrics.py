"""Each metric is defined once, for Prometheus and OTLP alike."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar

from otelprof._native import DURATION_BUCKETS_NS, STEP_COUNTERS
from otelprof.analysis.claims.candidate import Finding
from otelprof.analysis.detectors import KINDS_OF_ONE_PROCESS
from otelprof.core import log
from otelprof.core.identity import clean
from otelprof.core.version import __version__
from otelprof.export.report import Exemplar, Report
from otelprof.export.totals import StepTotals, TokenTimes, Totals
from otelprof.tables.collectives import Group
from otelprof.tables.devices import Clocks
from otelprof.tables.memory import CATEGORIES, highest

BUCKET_SECONDS = [bound / 1e9 for bound in DURATION_BUCKETS_NS]

_MAX_STEP_LABELS = 7
_MAX_FINDINGS = 8
_MAX_GROUPS = 24

Samples = Iterable[tuple[tuple[str, ...], float]]


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Literal["counter", "gauge"]
    labels: tuple[str, ...]
    help: str
    samples: Callable[[Report], Samples]

    def points(self, report: Report) -> list[tuple[dict[str, str], float]]:
        """Labels and values. A wrong one raises here, and not in the encoder that all metrics share."""
        return [
            (dict(zip(self.labels, map(clean, labels), strict=True)), float(value))
            for labels, value in self.samples(report)
        ]


@dataclass(frozen=True)
class Series:
    """A histogram's values for one step name."""

    step_name: str
    # One for each bound and one more; not cumulative.
    counts: list[int]
    sum_seconds: float
    exemplars: dict[int, Exemplar]


@dataclass(frozen=True)
class Histogram:
    name: str
    help: str
    # Gives a step name's buckets and their sum, if it has any.
    of_steps: Callable[[StepTotals], tuple[list[int], int] | None]

    def series(self, report: Report) -> Iterator[Series]:
        for label, steps in _by_label(report.totals).items():
            if parts := list(filter(None, map(self.of_steps, steps))):
                exemplars = {
                    key[2]: each for key, each in report.exemplars.items() if key[:2] == (self.name, label)
                }
                counts = [sum(bucket) for bucket in zip(*(buckets for buckets, _ in parts), strict=True)]
                yield Series(label, counts, sum(time for _, time in parts) / 1e9, exemplars)


_Definition = TypeVar("_Definition", Metric, Histogram)
_Encoded = TypeVar("_Encoded")


def encode_each(
    definitions: Iterable[_Definition], encode: Callable[[_Definition], _Encoded]
) -> list[_Encoded]:
    """A fault in one metric costs only that metric."""
    encoded = []
    for definition in definitions:
        with log.contained(f"the metric {definition.name}"):
            encoded.append(encode(definition))
    return encoded


def _of_tokens(times: TokenTimes | None) -> tuple[list[int], int] | None:
    return (times.buckets, times.sum_ns) if times else None


# In the order of the values of a chunk's exemplar.
HISTOGRAMS = (
    Histogram(
        "otelprof_step_duration_seconds",
        "Time of a step, without start-up, evaluation, checkpoints and idle time.",
        lambda step: (step.buckets, step.histogram_sum_ns),
    ),
    Histogram(
        "otelprof_time_to_first_token_seconds",
        "Time from the start of a step until it had generated its first token.",
        lambda step: _of_tokens(step.first_token),
    ),
    Histogram(
        "otelprof_time_per_output_token_seconds",
        "A step's mean time for each token after the first.",
        lambda step: _of_tokens(step.per_output_token),
    ),
)


def _by_label(totals: Totals) -> dict[str, list[StepTotals]]:
    labelled = defaultdict(list)
    for name, step in totals.steps.items():
        labelled[name if step.has_label else "other"].append(step)
    return labelled


def _metric(series: str, help: str, samples: Callable[[Report], Samples]) -> Metric:
    """`series` is as in `name{label,label}`. The name of a counter ends in `_total`."""
    name, *labels = re.findall(r"\w+", series)
    return Metric(name, "counter" if name.endswith("_total") else "gauge", tuple(labels), help, samples)


def _single(name: str, help: str, value: Callable[[Report], float | None]) -> Metric:
    return _metric(name, help, lambda report: [] if (found := value(report)) is None else [((), found)])


def _by(series: str, help: str, values: Callable[[Totals], Mapping[str, float]]) -> Metric:
    return _metric(series, help, lambda report: [((k,), v) for k, v in values(report.totals).items()])


def _by_step(series: str, help: str, values: Callable[[StepTotals], Mapping[str, float]]) -> Metric:
    def samples(report: Report) -> Samples:
        sums: dict[tuple[str, ...], float] = defaultdict(int)
        for label, steps in _by_label(report.totals).items():
            for step in steps:
                for key, value in values(step).items():
                    sums[label, key] += value
        return sums.items()

    return _metric(series, help, samples)


def _categories(report: Report) -> Samples:
    peaks = (peak for each in report.totals.steps.values() for peak in each.peaks)
    for device, peak in highest(peaks).items():
        for category in CATEGORIES:
            yield (device, category), sum(each.bytes for each in peak.holders if each.category == category)


def _memory(figure: str, help: str) -> Metric:
    def values(totals: Totals) -> dict[str, float]:
        sizes = {device: getattr(each, figure) for device, each in totals.device_memory.items()}
        return {device: size for device, size in sizes.items() if size or figure != "capacity_bytes"}

    return _by(f"otelprof_memory_{figure}{{device}}", help, values)


def _step_counter(key: str, name: str, help: str) -> Metric:
    def values(totals: Totals) -> dict[str, float]:
        counts = {
            label: sum(each.counters.get(key, 0) for each in steps)
            for label, steps in _by_label(totals).items()
            if any(key in each.counters for each in steps)
        }
        return {step: count / 1e9 if key.endswith("_ns") else count for step, count in counts.items()}

    return _by(name + "{step_name}", help, values)


def _current_findings(report: Report) -> list[Finding]:
    return [each for each in report.findings if each.kind != "stalled" or report.totals.stalled]


def _findings(report: Report) -> Samples:
    found = {each.kind for each in _current_findings(report)}
    return [((kind,), int(kind in found)) for kind in KINDS_OF_ONE_PROCESS]


def _of_groups(report: Report, value: Callable[[list[Group]], float | None]) -> Samples:
    """A group may have a backend for the host, and another for devices."""
    by_name = defaultdict(list)
    for group in report.trail.groups:
        by_name[group.name].append(group)
    values = ((own[0], value(own)) for own in list(by_name.values())[:_MAX_GROUPS])
    return [((group.name, group.description), found) for group, found in values if found is not None]


def _finding_shares(report: Report) -> Samples:
    shares: dict[tuple[str, ...], float] = defaultdict(float)
    for each in _current_findings(report)[:_MAX_FINDINGS]:
        shares[each.kind, each.subject, str(each.site or "")] += each.share or 0
    return shares.items()


def _phases(step: StepTotals) -> dict[str, float]:
    """Thousands of ranks that train need no series for phases that they lack."""
    times = step.phases_ns.items()
    return {phase: time / 1e9 for phase, time in times if time or phase not in ("prefill", "decode", "graph")}


def _in_flight(totals: Totals) -> dict[str, float]:
    counts: dict[str, float] = {label: 0 for label in _by_label(totals) if label not in ("train", "window")}
    for name, count in totals.in_flight.items():
        # A name gets its label when its first step ends.
        is_new = name not in totals.steps and len(counts) < _MAX_STEP_LABELS
        label = name if is_new or (name in totals.steps and totals.steps[name].has_label) else "other"
        counts[label] = counts.get(label, 0) + count
    return counts


def _info(report: Report) -> Samples:
    own = report.identity
    labels = (own.run_id, own.scheduler_id, own.attempt, __version__, own.torch_version, own.world_size)
    return [((*map(str, labels), own.host), 1)]


METRICS = (
    _metric("otelprof_finding{kind}", "1 while this process has that finding.", _findings),
    _metric(
        "otelprof_finding_share{kind,subject,site}",
        "The share of this process's time that mending a finding would save, or 0 if that has no measure.",
        _finding_shares,
    ),
    _metric(
        "otelprof_ended{how,phase,site}",
        "1 in the last push of a process that died or failed.",
        lambda report: [(report.ending, 1)] if report.ending else [],
    ),
    _by(
        "otelprof_host_wait_seconds_total{reason}",
        "Time for which steps had work to do, and were kept from it.",
        lambda totals: {reason: time / 1e9 for reason, time in totals.host_waits_ns.items()},
    ),
    _by_step(
        "otelprof_sampled_function_seconds_total{step_name,function}",
        "Time in each of the job's own functions, from stack samples of all steps.",
        lambda step: {function: time / 1e9 for function, time in step.functions_ns.items()},
    ),
    _by(
        "otelprof_collectives_started_total{group}",
        "Collectives that this rank has launched. In a hang, the rank with the fewest is the missing one.",
        lambda totals: {"all": totals.collectives_started} if totals.collectives_started else {},
    ),
    _metric(
        "otelprof_group_collectives_total{group,description}",
        "Collectives that this rank has launched in each group. In a hang, a rank "
        "with fewer is missing there.",
        lambda report: _of_groups(report, lambda own: sum(each.launched for each in own)),
    ),
    _metric(
        "otelprof_group_collective_seconds_total{group,description}",
        "Time from the start to the end of the timed collectives of each group. The late rank has least.",
        lambda report: _of_groups(report, lambda own: report.collective_ns.get(own[0].name, 0) / 1e9 or None),
    ),
    *(_step_counter(*each) for each in STEP_COUNTERS),
    _by_step(
        "otelprof_phase_seconds_total{step_name,phase}",
        "Time in each phase. Phases never overlap, and add up to the steps' wall time.",
        _phases,
    ),
    _by_step(
        "otelprof_slow_steps_total{step_name,cause}",
        "Steps that took much longer than usual.",
        lambda step: step.slow,
    ),
    _single(
        "otelprof_step_number",
        "Number of the last step that ended.",
        lambda r: r.totals.last_number if r.totals.steps else None,
    ),
    _single(
        "otelprof_last_step_timestamp_seconds",
        "When the last step ended.",
        lambda r: r.totals.last_step_unix_ns / 1e9 or None,
    ),
    _single(
        "otelprof_last_activity_timestamp_seconds",
        "When the job was last seen to run an op or a range.",
        lambda r: r.totals.last_activity_unix_ns / 1e9 or None,
    ),
    _by(
        "otelprof_paused{phase}",
        "1 while an open step is evaluating, saving a checkpoint, compiling or idle.",
        lambda totals: {
            phase: float(totals.pause == phase) for phase in ("eval", "checkpoint", "compile", "idle")
        },
    ),
    _by("otelprof_steps_in_flight{step_name}", "Inference steps and marked steps that are open.", _in_flight),
    _single("otelprof_stalled", "1 while an open step is stalled.", lambda r: int(r.totals.stalled)),
    _single(
        "otelprof_finished",
        "1 in the last push of a process that stopped with no exception.",
        lambda r: int(r.ended_normally),
    ),
    _by(
        "otelprof_work_total{unit}",
        "Work done, from otelprof.count() or a trainer's batches.",
        lambda totals: totals.work,
    ),
    _single("otelprof_compilations_total", "Compilations by torch.compile.", lambda r: r.totals.compilations),
    _single(
        "otelprof_stalls_total",
        "Times that an open step showed no activity for stall_after.",
        lambda r: r.totals.stalls,
    ),
    _by_step(
        "otelprof_sampled_steps_total{step_name,level}",
        "Steps whose ops were all recorded. Divide the other sampled series by this.",
        lambda step: {level: step.sampled[level] for level in ("ops", "deep")},
    ),
    _by_step(
        "otelprof_sampled_op_calls_total{step_name,op}",
        "Calls of each op in sampled steps.",
        lambda step: {op: total.calls for op, total in step.ops.items()},
    ),
    _by_step(
        "otelprof_sampled_op_self_seconds_total{step_name,op}",
        "Host time of each op in sampled steps, without that of the ops it calls.",
        lambda step: {op: total.self_ns / 1e9 for op, total in step.ops.items()},
    ),
    _by_step(
        "otelprof_sampled_op_gpu_seconds_total{step_name,op}",
        "Time of the GPU work that each op launched itself, in sampled steps.",
        lambda step: {op: total.gpu_ns / 1e9 for op, total in step.ops.items() if total.gpu_ns},
    ),
    _by_step(
        "otelprof_sampled_kernel_calls_total{step_name,kernel}",
        "Runs of each kernel in sampled steps.",
        lambda step: {name: total.calls for name, total in step.kernels.items()},
    ),
    _by_step(
        "otelprof_sampled_kernel_seconds_total{step_name,kernel}",
        "Time of each kernel in sampled steps.",
        lambda step: {name: total.gpu_ns / 1e9 for name, total in step.kernels.items()},
    ),
    _by(
        "otelprof_gpu_busy_seconds_total{device}",
        "Time in which a kernel, copy or set ran. Divide by the observed time for utilisation.",
        lambda totals: {name: each.busy_ns / 1e9 for name, each in totals.devices.items()},
    ),
    _by(
        "otelprof_gpu_observed_seconds_total{device}",
        "Time for which the device's work was recorded.",
        lambda totals: {name: each.observed_ns / 1e9 for name, each in totals.devices.items()},
    ),
    _by_step(
        "otelprof_gpu_phase_seconds_total{step_name,phase}",
        "The device's time from the start to the end of each phase, from CUDA events.",
        lambda step: {phase: time / 1e9 for phase, time in step.gpu_phases_ns.items() if time},
    ),
    _by(
        "otelprof_gpu_throttled_seconds_total{reason}",
        "Time for which the device's clock was held a tenth or more below its highest.",
        lambda totals: {why: time / 1e9 for why, time in (totals.clocks or Clocks()).throttled_ns.items()},
    ),
    _memory("allocated_bytes", "Device memory that tensors hold."),
    _memory("reserved_bytes", "Device memory that torch's allocator holds."),
    _memory("peak_bytes", "The most that tensors have held, by torch's own count."),
    _memory("capacity_bytes", "All of the device's memory."),
    _metric(
        "otelprof_memory_category_bytes{device,category}",
        "What the highest peak of a deep step was made of.",
        _categories,
    ),
    _by(
        "otelprof_out_of_memory_total{device}",
        "Allocations that failed.",
        lambda totals: dict.fromkeys(["cpu", *totals.device_memory], 0) | totals.out_of_memory,
    ),
    _single(
        "otelprof_overhead_seconds_total",
        "Time that otelprof has cost the job's threads.",
        lambda r: r.totals.overhead_ns / 1e9,
    ),
    _by(
        "otelprof_own_cpu_seconds_total{part}",
        "CPU time of otelprof's own threads in the job's process, and of its exporter.",
        lambda totals: {"threads": totals.own_threads_cpu_ns / 1e9, "exporter": totals.exporter_cpu_ns / 1e9},
    ),
    _single(
        "otelprof_exported_spans_total", "Spans that their destination accepted.", lambda r: r.exported_spans
    ),
    # One series is always there, so that `increase` has something to start from.
    _metric(
        "otelprof_dropped_total{what,reason}",
        "Everything that was lost, and why.",
        lambda r: {("spans", "queue_full"): 0, **r.dropped}.items(),
    ),
    _metric(
        "otelprof_info{run_id,scheduler_id,attempt,version,torch_version,world_size,host}",
        "The run that this process belongs to.",
        _info,
    ),
)
