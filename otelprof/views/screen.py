"""A summary on a terminal of up to 100 columns."""

import itertools
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from otelprof._native import format_bytes, format_duration
from otelprof.core.log import printable
from otelprof.findings.analysis import Device, Op, Steps, Summary

_WIDTH = 100
_ROWS = 8
_BARS = "▁▂▃▄▅▆▇█"
_PLAIN_BARS = "_.-=+*#@"


def show(summary: Summary, stderr: bool = False) -> None:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    console.width = min(console.width, _WIDTH) if console.is_terminal else _WIDTH
    _Screen(console).show(summary)


def _time(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e3:.0f} us" if nanoseconds < 999_500 else format_duration(round(nanoseconds))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _gpu_time(op: Op) -> str:
    return _time(op.gpu_ns_per_step) if op.gpu_ns_per_step else ""


def _device_row(device: Device) -> list[str]:
    memory = device.memory
    sizes = (
        [memory.allocated_bytes, memory.reserved_bytes, memory.peak_bytes, memory.capacity_bytes]
        if memory
        else [0] * 4
    )
    busy = "" if device.busy_share is None else f"{device.busy_share:.1%}"
    return [
        device.name,
        str(device.rank),
        busy,
        *(format_bytes(size) if size else "" for size in sizes),
    ]


class _Screen:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._bars = _PLAIN_BARS if console.options.ascii_only else _BARS

    def show(self, summary: Summary) -> None:
        self._line(summary.verdict, "bold")
        if summary.advice:
            self._line(f"Try: {summary.advice}")
        for steps in summary.steps:
            self._steps(steps)
        self._incidents(summary)
        self._ranks(summary)
        for steps in summary.steps:
            self._ops(steps)
            self._kernels(steps)
            self._memory(steps)
        self._devices(summary)
        self._footer(summary)

    def _text(self, text: str, style: str = "") -> Text:
        encoding = self._console.encoding
        return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding), style)

    def _line(self, text: str, style: str = "") -> None:
        self._console.print(self._text(text, style))

    def _heading(self, text: str) -> None:
        self._console.print()
        self._line(text, "bold")

    def _table(self, columns: dict[str, bool], rows: Iterable[Sequence[str]]) -> None:
        """`columns` says of each heading whether its cells are figures. Empty columns are left out."""
        table = Table(box=None, pad_edge=False, header_style="dim")
        rows = list(rows)
        filled = [any(cells) for cells in zip(*rows, strict=True)]
        for heading, figures in itertools.compress(columns.items(), filled):
            table.add_column(
                heading, justify="right" if figures else "left", no_wrap=figures, overflow="fold"
            )
        for row in rows:
            table.add_row(*map(self._text, itertools.compress(row, filled)))
        self._console.print(Padding(table, (0, 0, 0, 2), expand=False))

    def _steps(self, steps: Steps) -> None:
        start_up = f", of which the first took {_time(steps.start_up_ns)}" if steps.start_up_ns else ""
        self._heading(f"{steps.name}: {_counted(steps.count, 'step')}{start_up}")
        if not steps.percentiles_ns:
            return
        self._line(
            "  " + "   ".join(f"{label} {_time(time)}" for label, time in steps.percentiles_ns.items())
        )
        self._plot(steps.timeline, steps.percentiles_ns["max"])
        total = sum(steps.phase_ns_per_step.values())
        self._table(
            {"phase": False, "a step": True, "share": True, "": False},
            (
                (phase, _time(time), f"{time / total:.1%}", self._bars[-1] * round(40 * time / total))
                for phase, time in steps.phase_ns_per_step.items()
            ),
        )

    def _plot(self, timeline: list[tuple[int, int]], longest: int) -> None:
        """Each column shows the longest of its steps, so that one slow step is never averaged away."""
        if len(timeline) < 2:
            return
        width = min(len(timeline), self._console.width - 4)
        edges = [column * len(timeline) // width for column in range(width + 1)]
        peaks = [max(time for _, time in timeline[edges[i] : edges[i + 1]]) for i in range(width)]
        levels = len(self._bars)
        heights = [max(round(2 * levels * peak / max(longest, 1)), 1) for peak in peaks]
        for floor in (levels, 0):
            row = "".join(self._bars[min(h - floor, levels) - 1] if h > floor else " " for h in heights)
            self._line("  " + row, "cyan")
        first, last = f"step {timeline[0][0]}", f" {timeline[-1][0]}"
        self._line(f"  {first}{last.rjust(width - len(first))}", "dim")

    def _incidents(self, summary: Summary) -> None:
        incidents = summary.incidents
        if not incidents:
            return
        self._heading(
            "Slow, stalled and failed steps" + (f", the worst {_ROWS}" if len(incidents) > _ROWS else "")
        )
        for incident in incidents[:_ROWS]:
            rank = f", rank {incident.rank}" if len(summary.ranks) > 1 else ""
            cause = incident.cause if incident.kind == "slow" else incident.kind
            trace = f"   trace {incident.trace_id}" if incident.trace_id else ""
            self._line(f"  {incident.step_name} {incident.number}{rank}: {cause}{trace}")
            self._console.print(Padding(self._text(incident.explanation, "dim"), (0, 0, 0, 4), expand=False))

    def _ranks(self, summary: Summary) -> None:
        if len(summary.ranks) < 2:
            return
        late = summary.late_rank
        self._heading("Ranks" + (f": rank {late} is the late one" if late is not None else ""))
        ranks = sorted(summary.ranks, key=lambda rank: (rank.rank != late, rank.waiting_ns_per_step))
        self._table(
            {"rank": True, "process": False, "steps": True, "own work": True, "waiting": True},
            (
                (
                    str(rank.rank),
                    f"{rank.host}:{rank.pid}",
                    f"{rank.steps:,}",
                    _time(rank.own_ns_per_step),
                    _time(rank.waiting_ns_per_step),
                )
                for rank in ranks[:_ROWS]
            ),
        )

    def _ops(self, steps: Steps) -> None:
        if steps.ops:
            self._heading(f"Top ops of {steps.name}, from {_counted(steps.sampled, 'recorded step')}")
            self._table(
                {"op": False, "calls a step": True, "self time a step": True, "GPU time a step": True},
                (
                    (op.name, f"{op.calls_per_step:,.1f}", _time(op.self_ns_per_step), _gpu_time(op))
                    for op in steps.ops[:_ROWS]
                ),
            )

    def _kernels(self, steps: Steps) -> None:
        if steps.kernels:
            self._heading(f"Top kernels of {steps.name}")
            self._table(
                {"kernel": False, "runs a step": True, "time a step": True},
                (
                    (each.name, f"{each.calls_per_step:,.1f}", _gpu_time(each))
                    for each in steps.kernels[:_ROWS]
                ),
            )

    def _devices(self, summary: Summary) -> None:
        if summary.devices:
            self._heading("Devices")
            columns = dict.fromkeys(("busy", "allocated", "reserved", "peak", "capacity"), True)
            self._table({"device": False, "rank": True, **columns}, map(_device_row, summary.devices[:_ROWS]))

    def _memory(self, steps: Steps) -> None:
        if memory := steps.memory:
            self._heading(f"Memory in the latest deep step of {steps.name}")
            parts = {
                "parameters": memory.parameter_bytes,
                "gradients": memory.gradient_bytes,
                "optimizer state": memory.optimizer_state_bytes,
                "activations": memory.activation_bytes,
            }
            self._line(
                "  " + "   ".join(f"{part} {format_bytes(count)}" for part, count in parts.items() if count)
            )
            if memory.peak_op:
                where = memory.peak_op + (f" in {memory.peak_module}" if memory.peak_module else "")
                self._line(f"  recorded allocations peaked at {format_bytes(memory.peak_bytes)}, in {where}")

    def _footer(self, summary: Summary) -> None:
        self._console.print()
        if summary.work:
            self._line("Work: " + ", ".join(f"{amount:,.0f} {unit}" for unit, amount in summary.work.items()))
        dropped = ", ".join(f"{count:,} {what}" for what, count in summary.dropped.items()) or "nothing"
        died = any(incident.kind == "died" for incident in summary.incidents)
        state = "" if summary.finished else ", did not finish" if died else ", still running or killed"
        torch = f", torch {summary.torch_version}" if summary.torch_version else ""
        cost = f"cost about {summary.overhead_share:.2%}, " if summary.overhead_share else ""
        self._line(f"Run {summary.run_id} of {summary.service}{torch}{state}", "dim")
        self._line(
            f"otelprof {cost}exported {_counted(summary.exported_spans, 'span')} and dropped {dropped}",
            "dim",
        )
