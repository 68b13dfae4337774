"""The sections of a summary on a terminal."""

import re
from collections import defaultdict
from collections.abc import Mapping

from otelprof._native import format_bytes
from otelprof.analysis.summary.schema import Module, Op, Steps, Summary
from otelprof.tables.rows import COMPUTING, without_pauses
from otelprof.views.costs import CostScreen, short_module
from otelprof.views.memory import MemoryScreen
from otelprof.views.ranks import RankScreen
from otelprof.views.terminal import counted, duration

_ROWS = 8
_MODULE_ROWS = 12
_WAITS = {"core": "busy cores", "quota": "the CPU quota", "paused": "pauses", "gil": "the GIL"}
_PARTS = {
    "start_up": "start-up",
    "between_steps": "between steps",
    "between_attempts": "between attempts",
    "eval": "evaluation",
    "checkpoint": "checkpoints",
    "after_last_step": "after the last step",
}


def show(summary: Summary, stderr: bool = False) -> None:
    _Screen(stderr).show(summary)


def _worth_showing(every: list[Steps]) -> list[Steps]:
    """Windows beside other steps hold only the ops between those, which often take next to no time."""
    most = max((steps.count * steps.mean_ns for steps in every), default=0)
    return [steps for steps in every if steps.name != "window" or steps.count * steps.mean_ns >= most / 100]


def _cost(module: Module) -> float:
    return max(module.forward_ns_per_step + module.backward_ns_per_step, module.gpu_ns_per_step)


def _module_rows(modules: list[Module]) -> list[list[str]]:
    """Numbered layers that cost about the same share a row, so that they do not fill the table."""
    alike = defaultdict(list)
    for module in modules:
        alike[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", module.name), module.class_name].append(module)
    groups: list[tuple[str, list[Module]]] = []
    for (pattern, _), group in alike.items():
        if len(group) > 2 and _cost(group[0]) < 2 * _cost(group[-1]):
            groups.append((f"{pattern} (all {len(group)})", group))
        else:
            groups += [(module.name, [module]) for module in group]
    rows = []
    for name, group in sorted(groups, key=lambda each: -sum(map(_cost, each[1]))):
        times = (
            sum(getattr(each, f"{part}_ns_per_step") for each in group)
            for part in ("forward", "backward", "gpu")
        )
        held = sum(each.activation_bytes for each in group)
        rows.append(
            [
                short_module(name),
                group[0].class_name,
                *(duration(time) if time else "" for time in times),
                format_bytes(held) if held else "",
            ]
        )
    return rows


def _gpu_time(op: Op) -> str:
    return duration(op.gpu_ns_per_step) if op.gpu_ns_per_step else ""


class _Screen(CostScreen, MemoryScreen, RankScreen):
    def show(self, summary: Summary) -> None:
        self.line(summary.verdict, "bold")
        if summary.advice:
            self.line(f"Try: {summary.advice}")
        if summary.findings[1:]:
            self.heading("Other findings")
        for finding in summary.findings[1:_ROWS]:
            self.indented(finding.title, by=2, style="")
            self.indented(f"Try: {finding.advice}")
        self._best_changes(summary)
        shown = _worth_showing(summary.steps)
        for steps in shown:
            self._steps(steps)
        self._incidents(summary)
        self._run(summary)
        self._ranks(summary)
        self._collectives(summary)
        for steps in shown:
            self._functions(steps)
            self._lines(steps)
            self._floors(steps)
            self._modules(steps)
            self._ops(steps)
            self._kernels(steps)
        self._peak(summary)
        for steps in summary.steps if not any(each.curve for each in summary.peaks) else ():
            self._memory(steps)
        self._compiled_frames(summary)
        self._devices(summary)
        if not summary.source:
            self._footer(summary)

    def _steps(self, steps: Steps) -> None:
        start_up = f", of which the first took {duration(steps.start_up_ns)}" if steps.start_up_ns else ""
        self.heading(f"{steps.name}: {counted(steps.count, 'step')}{start_up}")
        for gap in steps.gaps:
            self.indented(gap, by=2, style="yellow")
        if not steps.percentiles_ns:
            return
        for title, times in (
            ("", steps.percentiles_ns),
            ("to the first token:  ", steps.time_to_first_token_ns),
            ("each further token:  ", steps.time_per_output_token_ns),
        ):
            if times:
                self.line(
                    f"  {title}" + "   ".join(f"{label} {duration(time)}" for label, time in times.items())
                )
        self._plot(steps.timeline, steps.percentiles_ns["max"])
        self._phases(steps)
        self.table(
            {"kind of step": False, "steps": True, "comes": False, "takes": True, "mostly": False},
            (
                (
                    kind.description,
                    f"{kind.count:,}",
                    f"1 in {kind.period}" if kind.period else "",
                    duration(sum(kind.phase_ns_per_step.values())),
                    next(iter(kind.phase_ns_per_step), ""),
                )
                for kind in steps.kinds[:_ROWS]
            ),
        )
        self.table(
            {"range": False, "calls a step": True, "time a step": True},
            (
                (each.name, f"{each.calls_per_step:,.1f}", duration(each.ns_per_step))
                for each in steps.ranges[:_ROWS]
            ),
        )
        if flops := steps.flops_per_second:
            use = f", which is {steps.hfu:.1%} of the device's peak (HFU)" if steps.hfu else ""
            self.line(f"  {flops / 1e12:.3g} TFLOP/s{use}")

    def _phases(self, steps: Steps) -> None:
        idle, share, timed = (
            steps.gpu_idle_ns_per_step,
            steps.host_bound_share,
            ", ".join(steps.timed_devices) or "one device",
        )
        self._shares("phase", "a step", without_pauses(steps.phase_ns_per_step), idle)
        if share is not None:
            self.line(
                f"  Steps are {'host' if share > 0.5 else 'device'}-bound: the GPU is idle for "
                f"{duration(sum(idle.values()))} a step, or {share:.0%}. These times are those of {timed}."
            )
            launching = sum(time for phase, time in idle.items() if phase in COMPUTING)
            if not steps.kernels and launching > sum(steps.phase_ns_per_step.values()) / 10:
                self.line("  Kernels that end before the next is launched count as idle time.")
        elif steps.gpu_phase_ns_per_step:
            self._shares("phase on the GPU", "a step", steps.gpu_phase_ns_per_step)
            self.line(
                f"  Only one stream of {timed} was timed. The steps may have work "
                "elsewhere, so they get no verdict."
            )

    def _shares(
        self, what: str, heading: str, times: Mapping[str, float], idle: Mapping[str, float] = {}
    ) -> None:
        whole = sum(times.values())
        self.table(
            {what: False, heading: True, "GPU idle": True, "share": True, "": False},
            (
                (
                    name,
                    duration(time),
                    duration(idle[name]) if name in idle else "",
                    f"{time / whole:.1%}",
                    self.bars[-1] * round(40 * time / whole),
                )
                for name, time in times.items()
                if time
            ),
        )

    def _run(self, summary: Summary) -> None:
        if wall := sum(summary.run_ns.values()):
            share = summary.training_share
            self.heading(
                f"The whole run: {duration(wall)}"
                + (f", of which {share:.0%} is training" if share is not None else "")
                + (
                    f", and {summary.goodput:.0%} goodput"
                    if summary.lost_ns and summary.goodput is not None
                    else ""
                )
            )
            names = {**_PARTS, "steps": "steps" if share is None else "training"}
            self._shares(
                "part", "time", {names.get(part, part): time for part, time in summary.run_ns.items()}
            )

    def _functions(self, steps: Steps) -> None:
        whole = sum(steps.phase_ns_per_step.values())
        if functions := [each for each in steps.functions if each.ns_per_step >= 0.01 * whole > 0]:
            when = "" if steps.host_bound_share is None else ", by the host's time"
            self.heading(f"Top functions of {steps.name}{when}")
            self.table(
                {"function, at its costliest line": False, "on thread": False, "a step": True, "share": True},
                (
                    (
                        each.site,
                        each.thread,
                        duration(each.ns_per_step),
                        f"{min(each.ns_per_step / whole, 1):.0%}",
                    )
                    for each in functions[:_ROWS]
                ),
            )

    def _modules(self, steps: Steps) -> None:
        if steps.modules:
            self.heading(f"Top modules of {steps.name}, a step, each with its submodules")
            columns = dict.fromkeys(("forward", "backward", "GPU", "activations"), True)
            self.table(
                {"module": False, "class": False, **columns}, _module_rows(steps.modules)[:_MODULE_ROWS]
            )
            if steps.timed_devices:
                self.line("  Forward and backward are the host's times here.", "dim")

    def _plot(self, timeline: list[tuple[int, int]], longest: int) -> None:
        """Each column shows the longest of its steps, so that one slow step is never averaged away."""
        if len(timeline) < 2:
            return
        width = min(len(timeline), self.width - 4)
        edges = [column * len(timeline) // width for column in range(width + 1)]
        peaks = [max(time for _, time in timeline[edges[i] : edges[i + 1]]) for i in range(width)]
        levels = len(self.bars)
        heights = [max(round(2 * levels * peak / max(longest, 1)), 1) for peak in peaks]
        for floor in (levels, 0):
            row = "".join(self.bars[min(h - floor, levels) - 1] if h > floor else " " for h in heights)
            self.line("  " + row, "cyan")
        first, last = f"step {timeline[0][0]}", f" {timeline[-1][0]}"
        self.line(f"  {first}{last.rjust(width - len(first))}", "dim")

    def _incidents(self, summary: Summary) -> None:
        incidents = summary.incidents
        if not incidents:
            return
        self.heading(
            "Slow, stalled and failed steps" + (f", the worst {_ROWS}" if len(incidents) > _ROWS else "")
        )
        for incident in incidents[:_ROWS]:
            rank = f", rank {incident.rank}" if len(summary.ranks) > 1 else ""
            cause = incident.cause if incident.kind == "slow" else incident.kind
            trace = f"   trace {incident.trace_id}" if incident.trace_id else ""
            self.line(f"  {incident.step_name} {incident.number}{rank}: {cause}{trace}")
            self.indented(incident.explanation)

    def _ops(self, steps: Steps) -> None:
        if steps.ops:
            self.heading(f"Top ops of {steps.name}, from {counted(steps.sampled, 'recorded step')}")
            callers = steps.costs.callers if steps.costs else {}
            self.table(
                {
                    "op": False,
                    "calls a step": True,
                    "self time a step": True,
                    "GPU time a step": True,
                    "mostly from": False,
                },
                (
                    (
                        op.name,
                        f"{op.calls_per_step:,.1f}",
                        duration(op.self_ns_per_step),
                        _gpu_time(op),
                        callers.get(op.name, ""),
                    )
                    for op in steps.ops[:_ROWS]
                ),
            )

    def _kernels(self, steps: Steps) -> None:
        if steps.kernels:
            self.heading(f"Top kernels of {steps.name}")
            self.table(
                {"kernel": False, "runs a step": True, "time a step": True},
                (
                    (each.name, f"{each.calls_per_step:,.1f}", _gpu_time(each))
                    for each in steps.kernels[:_ROWS]
                ),
            )

    def _memory(self, steps: Steps) -> None:
        """Older releases stored no peaks."""
        if memory := steps.memory:
            self.heading(f"Memory in the latest deep step of {steps.name}")
            parts = {
                "parameters": memory.parameter_bytes,
                "gradients": memory.gradient_bytes,
                "optimizer state": memory.optimizer_state_bytes,
                "activations": memory.activation_bytes,
            }
            self.line(
                "  " + "   ".join(f"{part} {format_bytes(count)}" for part, count in parts.items() if count)
            )
            if memory.peak_op:
                where = memory.peak_op + (f" in {memory.peak_module}" if memory.peak_module else "")
                device = {"": "", "cpu": " on the host"}.get(memory.peak_device, f" on {memory.peak_device}")
                peak = format_bytes(memory.peak_bytes)
                self.line(f"  recorded allocations{device} peaked at {peak}, in {where}")

    def _footer(self, summary: Summary) -> None:
        self.line("")
        if resident := max(rank.resident_bytes for rank in summary.ranks):
            waits = [
                f", {share:.0%} of step time lost to {_WAITS.get(reason, reason)}"
                for reason, share in summary.host_wait_shares.items()
                if share >= 0.01
            ]
            at_most = " at most" if len(summary.ranks) > 1 else ""
            children = max(rank.children_bytes for rank in summary.ranks)
            more = f", {format_bytes(children)} more in child processes" if children else ""
            self.line(f"Host: {format_bytes(resident)} resident{at_most}{more}{''.join(waits)}")
        for device, count in summary.failed_allocations.items():
            self.line(f"Out of memory: {counted(count, 'allocation')} failed on {device}")
        if padding := max((each.padding_share or 0 for each in summary.steps), default=0):
            self.line(f"Padding: {padding:.0%} of the positions in batches")
        for unit, amount in summary.work.items():
            rate = summary.work_per_second.get(unit)
            self.line(
                f"Work: {amount:,.0f} {unit}"
                + (f", {rate:,.{0 if rate >= 100 else 2}f} a second" if rate else "")
            )
        dropped = ", ".join(f"{count:,} {what}" for what, count in summary.dropped.items()) or "nothing"
        died = any(incident.kind == "died" for incident in summary.incidents)
        state = "" if summary.finished else ", did not finish" if died else ", still running or killed"
        torch = f", torch {summary.torch_version}" if summary.torch_version else ""
        attempt = f", attempt {summary.attempt}" if summary.attempt else ""
        self.line(f"Run {summary.run_id} of {summary.service}{attempt}{torch}{state}", "dim")
        if summary.overhead_share:
            self.line(_own_cost(summary), "dim")
        self.line(f"otelprof exported {counted(summary.exported_spans, 'span')} and dropped {dropped}", "dim")


def _own_cost(summary: Summary) -> str:
    text = f"otelprof cost about {summary.overhead_share:.2%} of the job's time"
    if cpu := summary.own_cpu_ns:
        whom = "each process" if len(summary.ranks) > 1 else "the job"
        text += f". Beside {whom}, its threads took {duration(cpu['threads'])} of CPU time"
        text += f" and its exporter {duration(cpu['exporter'])}"
    return text
