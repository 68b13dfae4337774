"""Puts a run's figures and the page's bundle into one file."""

import base64
import hashlib
import html
from importlib import resources

import msgspec

from otelprof.analysis.compare.schema import Comparison
from otelprof.analysis.summary import of_run as analysis
from otelprof.analysis.summary.schema import Summary
from otelprof.core.identity import clean
from otelprof.core.version import __version__
from otelprof.tables.run import Run
from otelprof.views.report import between_ranks, series, sites
from otelprof.views.report.timelines import Timelines

_MAX_INCIDENTS = 500
_MAX_DEVICES = 128
_MAX_PEAKS = 8
# The policy lets the page run its own script and nothing else, and fetch nothing.
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
<!--
{licences}-->
<style>{styles}</style>
<body>
<noscript>{verdict} The rest of this report needs JavaScript.</noscript>
<script type="application/json" id="data">{data}</script>
<script>{script}</script>
</html>
"""


def render(run: Run, comparison: Comparison | None) -> bytes:
    summary, left_out = analysis.analyse(run), list[str]()
    order = _most_telling_first(run, summary)
    timelines = Timelines()
    wanted = [each.trace_id or "" for each in summary.findings] + [
        each.trace_id for each in summary.incidents
    ]
    timelines.read(run.processes, order, wanted, left_out)
    data = {
        "version": __version__,
        "processes": [
            {"rank": each.rank, "host": each.host, "pid": each.pid, "attempt": each.attempt}
            for each in run.processes
        ],
        "start_unix_ms": min(each.start_unix_ns for each in run.processes) // 10**6
        if summary.torch_version
        else None,
        "device_name": run.processes[0].device_name,
        "series": series.of_run(run.processes, order, left_out),
        "timelines": timelines.steps,
        "texts": list(timelines.texts),
        "details": list(timelines.details),
        "has_local_traces": bool(run.trace_files()),
        "summary": _trimmed(summary, left_out),
        "waits": between_ranks.waits(run, summary),
        "attempts": between_ranks.attempts(run),
        "comparison": comparison,
        "left_out": left_out,
    }
    bundle = resources.files(__package__) / "bundle"
    script = (bundle / "report.js").read_text("utf-8")
    return clean(
        _PAGE.format(
            digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            title=html.escape(f"{summary.service}, run {summary.run_id}"),
            licences=(bundle / "LICENSES.txt").read_text("utf-8"),
            styles=(bundle / "report.css").read_text("utf-8"),
            verdict=html.escape(summary.verdict),
            # With no `<` left, no name can end the element.
            data=sites.encode(data).decode().replace("<", "\\u003c"),
            script=script,
        )
    ).encode()


def _most_telling_first(run: Run, summary: Summary) -> list[int]:
    """The indices of the processes: those that findings single out, rank 0, and then the busiest."""
    named = [each.ranks[0] for each in summary.findings if 0 < len(each.ranks) < summary.world_size]
    place_of = {rank: place for place, rank in enumerate(dict.fromkeys([*named, 0]))}
    return sorted(
        range(len(run.processes)),
        key=lambda at: (
            place_of.get(summary.ranks[at].rank, len(place_of)),
            -summary.ranks[at].attempt,
            -summary.ranks[at].own_ns_per_step,
        ),
    )


def _trimmed(summary: Summary, left_out: list[str]) -> Summary:
    if len(summary.incidents) > _MAX_INCIDENTS:
        left_out.append(
            f"Of {len(summary.incidents):,} slow and failed steps, the worst {_MAX_INCIDENTS} are listed."
        )
    if len(summary.devices) > _MAX_DEVICES:
        left_out.append(f"Of {len(summary.devices):,} devices, the first {_MAX_DEVICES} are listed.")
    if summary.missing_ranks:
        left_out.append(
            f"{len(summary.missing_ranks):,} of {summary.world_size:,} ranks have left no files here."
        )
    left_out += [f"In {steps.name} steps: {gap}" for steps in summary.steps for gap in steps.gaps]
    left_out += [f"The job dropped {count:,} {what}." for what, count in summary.dropped.items()]
    return msgspec.structs.replace(
        summary,
        incidents=summary.incidents[:_MAX_INCIDENTS],
        devices=summary.devices[:_MAX_DEVICES],
        collectives=[msgspec.structs.replace(each, ranks=[]) for each in summary.collectives[:_MAX_DEVICES]],
        peaks=summary.peaks[:_MAX_PEAKS],
        ranks=[],
        missing_ranks=[],
    )
