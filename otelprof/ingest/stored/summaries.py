"""The summary file that each process keeps up to date: its facts, and its rows merged over the whole run."""

from pathlib import Path

import msgspec

from otelprof.core import log
from otelprof.ingest import bounded
from otelprof.ingest.groups import MemberCount
from otelprof.ingest.stored.table_files import Fetch, StoredTables, no_fetch
from otelprof.tables import encoding
from otelprof.tables.process import Process

# A new field with a default needs no new format. Any other change needs one, and a migration.
FORMAT = 4
# A summary is usually under 2 MiB.
MAX_BYTES = 256 * 2**20
# A process counts at most 32, and each costs a pass over its rows.
MAX_STEP_NAMES = 128


class _Header(msgspec.Struct):
    format: int
    start_unix_ns: int = 0


def encoded(process: Process) -> bytes:
    return encoding.ENCODER.encode({"format": FORMAT, **msgspec.structs.asdict(process)})


def started_at(file: Path) -> int | None:
    """When the session that wrote this summary began, if it can be read."""
    try:
        return msgspec.json.decode(bounded.read_whole(file, MAX_BYTES), type=_Header).start_unix_ns
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None


def read(file: Path, member_count: MemberCount, fetch: Fetch = no_fetch) -> Process | None:
    """`member_count` is shared by the files of one folder."""
    try:
        process = _decode(bounded.read_whole(file, MAX_BYTES), file, fetch)
        if len(process.steps) > MAX_STEP_NAMES:
            raise ValueError(f"it has over {MAX_STEP_NAMES} names of steps")
        _check_integers(process)
        member_count.add(process.trail)
        return process
    except (AttributeError, KeyError, TypeError, RecursionError):
        log.say(f"{file} is left out: it is not an otelprof summary")
    except OverflowError:
        log.say(f"{file} is left out: it has a number of over 64 bits")
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.say(f"{file} is left out: {getattr(error, 'strerror', None) or error}")
    return None


def _check_integers(process: Process) -> None:
    """Raises `OverflowError` for one of over 64 bits, which JSON can hold, but MessagePack cannot."""
    msgspec.msgpack.encode(process, enc_hook=lambda site: None)


def _decode(text: bytes, file: Path, fetch: Fetch) -> Process:
    format = msgspec.json.decode(text, type=_Header).format
    if format > FORMAT:
        raise ValueError(f"its format, {format}, needs a newer otelprof")
    if format < FORMAT:
        from otelprof.ingest.stored import migrations

        return migrations.process_of(text, format, file, fetch)
    process: Process = encoding.decoder(Process).decode(text)
    process.tables = StoredTables(file, process, fetch)
    return process
