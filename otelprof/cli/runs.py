"""What the commands that take a `RUN` share."""

import contextlib
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from otelprof.core import log
from otelprof.core.errors import OptionError
from otelprof.ingest.stored import folders
from otelprof.reading import opening
from otelprof.tables.run import NoRun, Run


class Unusable(click.ClickException):
    """Status 1 is for a comparison that has found a slowdown, or an export that has lost something."""

    exit_code = 2


def refuse_to_overwrite(output: Path | None, names: Sequence[str]) -> None:
    if output is not None and output.resolve() in (Path(name).resolve() for name in names):
        raise click.UsageError(log.printable(f"{output} is an input. Give -o another file"))


@contextlib.contextmanager
def impossible_values() -> Iterator[None]:
    """Reading checks each value's type and size, but not that it makes sense, as a negative time does not."""
    try:
        yield
    except (OptionError, OSError):
        raise
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        raise NoRun(
            f"the run cannot be analysed ({cause}). One of its files holds a value that no job writes, "
            "or else this is a fault in otelprof, which you could report"
        ) from error


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        with impossible_values():
            yield
    except BrokenPipeError:
        raise
    except (NoRun, OptionError, OSError) as error:
        raise Unusable(log.printable(str(error))) from None


@contextlib.contextmanager
def all_opened(name: str) -> Iterator[list[Run]]:
    with explained(), opening.Source([name], every_run=True) as source:
        source.refresh()
        yield opening.all_runs(source.folder, source.fetch)


@contextlib.contextmanager
def opened(names: Sequence[str], max_spans: int | None = None) -> Iterator[Run]:
    with explained(), opening.Source(names) as source:
        source.refresh()
        with opening.as_folder(source.paths, max_spans) as folder:
            yield folders.latest(folder, fetch=source.fetch)
