"""A run's steps as CSV."""

import csv
import datetime
import re
from collections.abc import Iterator
from typing import TextIO

from otelprof.core.log import printable
from otelprof.tables.process import Process
from otelprof.tables.rows import total
from otelprof.tables.run import Run

_COLUMNS = (
    "run_id rank attempt host pid step_name step steps end_time time_ns longest_ns outcome cpu_ns "
    "resident_bytes device_bytes input_elements input_tokens output_tokens trace_id explanation"
)


# All but tabs and the ends of lines.
_CONTROLS = re.compile(r"\r(?!\n)|[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def write(run: Run, out: TextIO) -> None:
    phases = list(total(row.phases_ns for process in run.processes for row in process.overall))
    waits = list(total(each.host_waits_ns for each in run.processes))
    table = csv.writer(out)
    table.writerow(
        [
            *_COLUMNS.split(),
            *(_text(f"phase_{each}_ns") for each in phases),
            *(_text(f"wait_{each}_ns") for each in waits),
        ]
    )
    for process in run.processes:
        table.writerows(_rows(process, phases, waits))


def _text(value: str) -> str:
    """A terminal obeys control characters, and a spreadsheet takes some cells for formulas."""
    value = _CONTROLS.sub(lambda found: printable(found[0]), value.replace("\0", "\ufffd"))
    return (
        f"'{value}"
        if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
        else value
    )


def _rows(who: Process, phases: list[str], waits: list[str]) -> Iterator[list[object]]:
    """A coarse row has the means of its steps."""
    incidents = {(each.step_name, each.number): each for each in who.incidents}
    for point in who.tables.steps():
        steps = point.steps or 1
        incident = incidents.get((point.name, point.number)) if point.steps == 1 else None
        # What a row without an end lacks was never stored, so it is empty, and not 0.
        is_whole = point.end_unix_ns != 0
        end = datetime.datetime.fromtimestamp(point.end_unix_ns / 1e9, datetime.timezone.utc)
        yield [
            _text(who.run_id),
            who.rank,
            who.attempt,
            _text(who.host),
            who.pid,
            _text(point.name),
            point.number,
            point.steps,
            end.isoformat(timespec="microseconds") if is_whole else None,
            point.time_ns // steps if is_whole or steps == 1 else None,
            point.longest_ns or point.time_ns,
            point.outcome or (incident.cause if incident and incident.kind == "slow" else ""),
            *(
                each or None
                for each in (
                    point.cpu_ns // steps,
                    point.resident_bytes,
                    point.device_bytes,
                    point.elements // steps,
                    point.input_tokens // steps,
                    point.output_tokens // steps,
                )
            ),
            incident and incident.trace_id,
            incident and _text(incident.explanation),
            *(point.phases_ns.get(each, 0) // steps if is_whole else None for each in phases),
            *(point.waits_ns.get(each, 0) // steps if is_whole else None for each in waits),
        ]
