"""`periodic`, with the subject `checkpoint`: saving takes much of the run, or writes far too many bytes."""

import itertools
import math
import statistics
from collections.abc import Iterator

from otelprof.analysis import edits
from otelprof.analysis.claims.candidate import Candidate, Claim, Selection
from otelprof.analysis.wording import duration, format_bytes
from otelprof.tables.process import Process
from otelprof.tables.rows import Row, total
from otelprof.tables.site import NO_SITE, Site

_LEAST_SAVES = 3
# Saving is needed, so only a large share is worth a finding, unless most of the bytes are not.
_LEAST_SHARE = 0.25
# Advice brings saving down to this share of the time in steps.
_FAIR_SHARE = 0.05
# A checkpoint may hold a second copy of all the state, such as a moving average or weights in float32.
_MOST_COPIES = 3
# A longer interval puts too much work at risk.
_LONGEST_INTERVAL_NS = 3600 * 10**9


def find(process: Process) -> Iterator[Candidate]:
    for name, rows in process.rows_by_name.items():
        time = sum(row.phases_ns.get("checkpoint", 0) for row in rows if row.is_timed)
        if name != "window" and time >= _FAIR_SHARE * process.time_ns:
            yield from _of_steps(process, name, time)


def steps_apart(process: Process, name: str) -> float:
    """The usual number of steps from one checkpoint to the next, or 0 if there was none."""
    positions = [row.position for row in process.tables.recent(name) if row.steps_with("checkpoint")]
    if len(positions) >= _LEAST_SAVES:
        return statistics.median_low(later - earlier for earlier, later in itertools.pairwise(positions))
    timeline = process.tables.timeline(name)
    saving = [row for row in timeline if row.steps_with("checkpoint")]
    saves = sum(row.steps_with("checkpoint") for row in saving)
    if saves < 2 or saves > len(saving):
        return sum(row.steps for row in timeline) / saves if saves else 0
    # The steps before the first save and after the last are no whole interval.
    apart = (saving[-1].position - saving[0].position) / (saves - 1)
    # A row dates its save only to within its range of steps, so later digits would be chance.
    return float(f"{apart:.2g}")


def _of_steps(process: Process, name: str, time: int) -> Iterator[Candidate]:
    saving = [row for row in process.tables.timeline(name) if row.steps_with("checkpoint")]
    saves = sum(row.steps_with("checkpoint") for row in saving)
    written, state = process.checkpoint_bytes, _state_bytes(process, name)
    # One rank may write the shards of all.
    is_oversized = state > 0 and written > _MOST_COPIES * state * process.world_size
    if saves < _LEAST_SAVES or not (is_oversized or time >= _LEAST_SHARE * process.time_ns):
        return
    apart = steps_apart(process, name)
    title = f"Checkpoints take {time / process.time_ns:.0%} of the time: {duration(time / saves)} each, "
    title += f"every {apart:.0f} steps." if apart >= 1.5 else "in every step."
    if written:
        title += f" Each writes {format_bytes(written)}"
        title += f", and the model and its optimizer hold {format_bytes(state)}." if state else "."
    if is_oversized:
        saved = time * (1 - state / written)
        advice = (
            "Save only what a restart needs. torch.save writes all of the buffer that a tensor is a view of, "
            "so clone() such tensors first."
        )
    else:
        advice, saved = _less_often(process, process.usual[name], time / saves, apart)
        saved *= time
    yield Candidate(
        kind="periodic",
        share_is_bound=True,
        title=title,
        advice=advice,
        steps=(saving[0].number, saving[-1].last_number),
        subject="checkpoint",
        site=edits.edit_for(process, "save_interval").site or _saving_line(process, name) or None,
        step_name=name,
        claims=[Claim(Selection(name=name, phases=("checkpoint",)), saved, process.rank)],
        stated_ns=time,
    )


def _state_bytes(process: Process, name: str) -> int:
    memory = process.steps[name].memory
    return memory.parameter_bytes + memory.optimizer_state_bytes if memory else 0


def _saving_line(process: Process, name: str) -> Site:
    lines = (line for row in process.rows_by_name[name] for line in row.lines if line.phase == "checkpoint")
    return next(iter(total({line.site: line.time_ns} for line in lines)), NO_SITE)


def _less_often(process: Process, usual: Row, save_ns: float, apart: float) -> tuple[str, float]:
    """The advice, and the share of the time in checkpoints that it would save."""
    step_ns = max(usual.median_ns, 1)
    steps = math.ceil(min(save_ns / _FAIR_SHARE, _LONGEST_INTERVAL_NS) / step_ns)
    # A round number is easier to take over.
    unit = 10 ** (len(str(steps)) - 1)
    steps = math.ceil(steps / unit) * unit
    in_background = "in the background, with torch.distributed.checkpoint.async_save"
    if steps <= apart:
        return f"Save {in_background}, or to faster storage.", 1
    text = f"Save every {steps:,} steps, which is every {duration(steps * step_ns)}."
    if instruction := edits.edit_for(process, "save_interval", steps).instruction:
        text += f" {instruction}."
    # On the host, a thread that saves would take its core from the model.
    if process.device_name:
        text += f" Or save {in_background}."
    return text, 1 - apart / steps
