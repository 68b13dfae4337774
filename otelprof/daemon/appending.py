import os
from pathlib import Path


def append_whole(path: Path, record: bytes) -> None:
    """On a full disk the file stays as it was. Half a record would spoil the next one too."""
    with open(path, "ab", buffering=0) as file:
        end = file.tell()
        try:
            rest = memoryview(record)
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            os.ftruncate(file.fileno(), end)
            raise
