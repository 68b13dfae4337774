"""The sections that the summary has both on one screen and in full."""

from otelprof.analysis.claims.candidate import Finding
from otelprof.analysis.summary.schema import PartLine, Steps, Summary
from otelprof.views.terminal import Terminal, counted, duration

_PARTS = {
    "start_up": "start-up",
    "between_steps": "between steps",
    "between_attempts": "between attempts",
    "eval": "evaluation",
    "checkpoint": "checkpoints",
    "after_last_step": "after the last step",
}


def name_of_part(part: str, summary: Summary) -> str:
    if part == "steps" and summary.training_share is not None:
        return "training"
    return _PARTS.get(part, part)


def is_import(line: PartLine) -> bool:
    return line.library_site is not None and line.library_site.file.startswith("<frozen importlib")


def place_of(line: PartLine) -> str:
    if is_import(line):
        return f"{line.site}, which imports modules" if line.site else "importing modules"
    if line.site and line.library_site:
        return f"{line.site}, which calls {line.library_site}"
    return str(line.site or line.library_site or "starting Python and importing torch")


def worth_showing(every: list[Steps]) -> list[Steps]:
    """Windows beside other steps hold only the ops between those, which often take next to no time."""
    most = max((steps.count * steps.mean_ns for steps in every), default=0)
    return [steps for steps in every if steps.name != "window" or steps.count * steps.mean_ns >= most / 100]


class StepScreen(Terminal):
    def _verdict(self, summary: Summary) -> list[Finding]:
        """Gives the findings that it has not shown."""
        self.line(summary.verdict, "bold")
        if summary.advice:
            self.line(f"Try: {summary.advice}")
        return [finding for finding in summary.findings if finding.title not in summary.verdict]

    def _finding(self, finding: Finding) -> None:
        self.indented(finding.title, by=2, style="")
        if finding.advice:
            self.indented(f"Try: {finding.advice}")

    def _step_time(self, steps: Steps, has_plot: bool = True) -> None:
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
        if cycle := steps.cycle:
            self.line(
                f"  A rollout and its {cycle.steps:,.0f} updates take {duration(cycle.time_ns)}: "
                f"{duration(cycle.rollout_ns)} for the rollout, and {duration(cycle.update_ns)} an update."
            )
        if has_plot:
            self._plot(steps.timeline, steps.percentiles_ns["max"])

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

    def _requests(self, summary: Summary) -> None:
        if times := summary.request_ns:
            self.line(
                "Whole requests:  " + "   ".join(f"{label} {duration(time)}" for label, time in times.items())
            )

    @staticmethod
    def _rate(rate: float) -> str:
        return f"{rate:,.{0 if rate >= 100 else 2}f}"

    @staticmethod
    def _run_called(summary: Summary) -> str:
        died = any(incident.kind == "died" for incident in summary.incidents)
        state = "" if summary.finished else ", did not finish" if died else ", still running or killed"
        torch = f", torch {summary.torch_version}" if summary.torch_version else ""
        attempt = f", attempt {summary.attempt}" if summary.attempt else ""
        return f"Run {summary.run_id} of {summary.service}{attempt}{torch}{state}"
