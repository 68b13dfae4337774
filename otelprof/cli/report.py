import contextlib
import gc
from pathlib import Path

import click

from otelprof.cli import runs
from otelprof.core import log

# The page pans smoothly with this many.
_MAX_SPANS = 20_000


@click.command()
@click.argument("paths", metavar="[RUN]...", nargs=-1)
@click.option("-o", "--output", type=Path, metavar="FILE", default="otelprof-report.html", show_default=True)
@click.option("--base", metavar="RUN", help="Also compare the run with this one.")
def report(paths: tuple[str, ...], output: Path, base: str | None) -> None:
    """Write one HTML file that shows a run, and needs no network.

    RUN is a run's folder, a folder of runs (the latest is taken), or torch.profiler trace files. It may be a
    URL.
    """
    from otelprof.analysis.compare import comparison
    from otelprof.views.report import page

    runs.refuse_to_overwrite(output, [*paths, *filter(None, [base])])
    with contextlib.ExitStack() as opened:
        # A large run makes millions of objects, none of which is garbage.
        gc.disable()
        opened.callback(gc.enable)
        run = opened.enter_context(runs.opened(paths, _MAX_SPANS))
        compared = comparison.compare(opened.enter_context(runs.opened([base])), run) if base else None
        output.write_bytes(page.render(run, compared))
    click.echo(log.printable(f"The report is in {output.absolute()}"))
