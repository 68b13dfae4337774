"""`compile`: torch.compile breaks a graph, compiles a frame again and again, or has given up on it."""

import re
from collections.abc import Iterator

from msgspec import structs

from otelprof.analysis.claims.candidate import OWN, Candidate, Claim, Selection
from otelprof.analysis.detectors import change
from otelprof.analysis.wording import duration
from otelprof.tables.process import CompiledFrame, Process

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


def find(process: Process) -> Iterator[Candidate]:
    frames = process.compiled_frames
    repeated = [
        frame for frame in frames if frame.gave_up_at is not None or frame.recompiles > _USUAL_RECOMPILES
    ]
    if repeated:
        yield _recompiled(process, repeated)
    if breaks := {site: reason for frame in frames for site, reason in frame.breaks}:
        site, reason = next(iter(breaks.items()))
        more = f" It does so at {len(breaks):,} lines in all." if len(breaks) > 1 else ""
        yield Candidate(
            kind="compile",
            title=f"torch.compile breaks its graph at {site}: {reason.rstrip('.')}.{more}",
            advice=_fitting(_BREAKS, reason),
            subject="graph_break",
            site=site,
            is_minor=True,
        )


def _recompiled(process: Process, frames: list[CompiledFrame]) -> Candidate:
    frame = max(frames, key=lambda each: (each.gave_up_at is not None, each.recompile_ns))
    lost, limit = sum(each.recompile_ns for each in frames), frame.gave_up_at
    compiled = f"the model that is called at {frame.site}" if frame.is_call else frame.site.whole_function
    title = (
        f"torch.compile recompiled {compiled} {frame.recompiles:,} times, which "
        f"took {duration(lost)}. The guard that failed last was: {frame.guard}."
    )
    steps = frame.first_recompile_at, frame.last_recompile_at if limit is None else process.last_number
    rows = Selection(steps=steps, phases=("compile",), part=(*OWN, "recompiles"))
    claims = [Claim(rows, min(lost, process.time_ns), process.rank)]
    if limit is not None:
        title += f" At step {limit} it hit its recompile limit, and has fallen back to eager since."
        if slower := _claims_of_change_at(limit, process):
            claims += slower
            title += f" That has cost another {duration(sum(claim.time_ns for claim in slower))}."
    return Candidate(
        kind="compile",
        title=title,
        advice=_fitting(_GUARDS, frame.guard),
        steps=steps,
        subject="recompiles" if limit is None else "recompile_limit",
        site=frame.site,
        claims=claims,
    )


def _claims_of_change_at(number: int, process: Process) -> list[Claim]:
    """What steps have lost since they slowed at about that step."""
    return [
        structs.replace(claim, rows=structs.replace(claim.rows, part=(*OWN, "eager")))
        for found in change.find(process)
        if found.kind == "regression" and found.steps and abs(found.steps[0] - number) <= _NEAR
        for claim in found.claims
    ]
