"""A process's tables as text that fits a slot of the channel. `otelprof.summary()` needs them in the job."""

import base64
import zlib

from otelprof.tables import encoding
from otelprof.tables.rollup import Ranges
from otelprof.tables.rows import RecordedStep, Row
from otelprof.tables.step_tables import Tables

# The slot has 1 MiB, and also holds the exporter's counts.
_MAX_CHARACTERS = 800_000
_Packed = tuple[list[Row], list[Ranges], list[Row], list[RecordedStep]]


def pack(tables: Tables, overall: list[Row]) -> str:
    """What does not fit is left out: older recorded steps, then the recent rows, and then all but `overall`."""
    ranges, recent, recorded = list(tables.all_ranges().values()), tables.all_recent(), tables.all_recorded()
    latest = list({step.row.name: step for step in recorded if step.is_deep}.values())
    choices: list[_Packed] = [
        (overall, ranges, recent, recorded),
        (overall, ranges, recent, latest),
        (overall, ranges, [], latest),
        (overall, ranges, [], []),
        (overall, [], [], []),
    ]
    texts = (
        base64.b64encode(zlib.compress(encoding.ENCODER.encode(choice), 1)).decode() for choice in choices
    )
    return next((text for text in texts if len(text) <= _MAX_CHARACTERS), "")


def unpack(text: str) -> tuple[Tables, list[Row]]:
    if not text:
        return Tables(), []
    overall, ranges, recent, recorded = encoding.decoder(_Packed).decode(
        zlib.decompress(base64.b64decode(text))
    )
    return Tables(ranges, recent, recorded), overall
