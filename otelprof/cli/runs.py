"""What the commands that take a `RUN` share."""

import contextlib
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
def explained() -> Iterator[None]:
    try:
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
