"""`compile`: torch.compile breaks a graph, compiles a frame again and again, or has given up on it."""

import re
from collections.abc import Iterator

from otelprof.core.identity import CompiledFrame
from otelprof.findings.sums import duration
from otelprof.model.finding import Found
from otelprof.model.run import Process
from otelprof.model.site import function_of, shown

# The first change of a size makes it dynamic, and evaluation needs a graph of its own.
_USUAL_RECOMPILES = 2
# A change in step time is dated to within so many steps.
_NEAR = 4
# By the guard that failed. The first that matches counts.
_GUARDS = {
    r"size mismatch|\.size\(\)\[": "Keep input shapes fixed, pad them to a few sizes, or mark the dimension "
    "that varies with torch._dynamo.mark_dynamic.",
    "rank mismatch": "Give that tensor the same number of dimensions in every call.",
    "stride mismatch": "Give that tensor the same layout in every call, as with contiguous().",
    "dtype mismatch|dispatch key": "Give that tensor the same type and device in every call.",
    r"requires_grad|GLOBAL_STATE|\.training": "Call it in one mode, or compile a function for each mode.",
    "check_obj_id|check_type_id|ID_MATCH|__code__": "It is given a new object or function each time. Make "
    "that once, outside the loop.",
    r"^len\(": "Keep that collection's length fixed, or stack it into one tensor.",
    r"== -?[\d.]": "Pass that number as a tensor, so that its value is not part of the graph.",
    "": "That Python value is part of the graph. Keep it out of the compiled function, or keep it constant.",
}
_BREAKS = {
    r"item\(\)|tolist|Data-dependent|data-dependent": "The graph cannot hold a tensor's value. Use "
    "torch.where or torch.cond, or read the value outside the compiled function.",
    "print|logg": "Print or log outside the compiled function.",
    "": "Move that call out of the compiled function. fullgraph=True makes each "
    "break an error with its reason.",
}


def _fitting(advice: dict[str, str], reason: str) -> str:
    return next(text for pattern, text in advice.items() if re.search(pattern, reason))


def find(process: Process) -> Iterator[Found]:
    frames = process.compiled_frames
    repeated = [
        each for each in frames if each["gave_up_at"] is not None or each["recompiles"] > _USUAL_RECOMPILES
    ]
    if repeated:
        yield _recompiled(process, repeated)
    if breaks := {site: reason for each in frames for site, reason in each["breaks"].items()}:
        site, reason = next(iter(breaks.items()))
        more = f" It does so at {len(breaks):,} lines in all." if len(breaks) > 1 else ""
        yield Found(
            kind="compile",
            title=f"torch.compile breaks its graph at {shown(site)}: {reason.rstrip('.')}.{more}",
            advice=_fitting(_BREAKS, reason),
            subject="graph_break",
            site=site,
        )


def _recompiled(process: Process, frames: list[CompiledFrame]) -> Found:
    frame = max(frames, key=lambda each: (each["gave_up_at"] is not None, each["recompile_ns"]))
    lost, limit = sum(each["recompile_ns"] for each in frames), frame["gave_up_at"]
    title = (
        f"torch.compile recompiled {shown(function_of(frame['site']))} {frame['recompiles']:,} times, which "
        f"took {duration(lost)}. The guard that failed last was: {frame['guard']}."
    )
    share = lost / process.time_ns
    if limit is not None:
        title += f" At step {limit} it hit its recompile limit, and has fallen back to eager since."
        changes = (each for each in process.history_findings if each.kind == "regression" and each.steps)
        if slower := sum(
            each.share or 0 for each in changes if each.steps and abs(each.steps[0] - limit) <= _NEAR
        ):
            share += slower
            title += f" That has cost another {duration(slower * process.time_ns)}."
    return Found(
        kind="compile",
        title=title,
        advice=_fitting(_GUARDS, frame["guard"]),
        share=min(share, 1),
        steps=(
            frame["first_recompile_at"],
            process.last_number if limit is not None else frame["last_recompile_at"],
        ),
        subject="recompiles" if limit is None else "recompile_limit",
        site=frame["site"],
        place="compile",
    )
