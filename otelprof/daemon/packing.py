"""A process's tables as text that fits a slot of the channel. `otelprof.summary()` needs them in the job."""

import base64
import zlib

from msgspec import Struct, structs

from otelprof.tables import encoding
from otelprof.tables.rollup import Ranges
from otelprof.tables.rows import RecordedStep, Row
from otelprof.tables.step_tables import Tables

# The slot has 1 MiB, and also holds the exporter's counts.
_MAX_CHARACTERS = 800_000


class Packed(Struct):
    overall: list[Row] = []
    ranges: list[Ranges] = []
    recent: list[Row] = []
    recorded: list[RecordedStep] = []
    free_host_bytes: int | None = None
    # What did not fit, in words for the user.
    left_out: str = ""


def pack(tables: Tables, overall: list[Row], free_host_bytes: int | None) -> str:
    ranges, recorded = list(tables.all_ranges().values()), tables.all_recorded()
    latest = list({step.row.name: step for step in recorded if step.is_deep}.values())
    whole = Packed(overall, ranges, tables.all_recent(), recorded, free_host_bytes)
    for choice in (
        whole,
        structs.replace(whole, recorded=latest, left_out="the ops of all but the latest deep step"),
        structs.replace(whole, recorded=latest, recent=[], left_out="older ops and the latest steps' rows"),
        structs.replace(whole, recorded=[], left_out="all ops"),
        structs.replace(whole, recorded=[], recent=[], left_out="all ops and the latest steps' rows"),
        Packed(overall, free_host_bytes=free_host_bytes, left_out="all but the sums of the steps"),
    ):
        # The ops are compressed already, so a choice with too many of them is not worth encoding.
        if sum(len(piece) for step in choice.recorded for piece in step.pieces) > _MAX_CHARACTERS * 3 // 4:
            continue
        text = base64.b64encode(zlib.compress(encoding.ENCODER.encode(choice), 1)).decode()
        if len(text) <= _MAX_CHARACTERS:
            return text
    return ""


def unpack(text: str) -> Packed:
    if not text:
        return Packed()
    packed: Packed = encoding.decoder(Packed).decode(zlib.decompress(base64.b64decode(text)))
    return packed
