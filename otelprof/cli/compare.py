import json
import sys

import click
import msgspec

from otelprof.analysis.compare import comparison, repeats
from otelprof.cli import runs
from otelprof.views import comparison as view


def _share(context: object, option: object, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = -1
    # A bare 5 is far more likely to mean 5 % than 500 %, and a gate that never closes would go unnoticed.
    if not 0 <= share < (1e6 if "%" in text else 1):
        raise click.BadParameter(f"{text!r} is not a slowdown such as 5% or 0.05")
    return share


@click.command()
@click.argument("base")
@click.argument("new")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option(
    "--fail-above",
    callback=_share,
    metavar="SHARE",
    help="Exit with status 1 if steps are surely more than this much slower, such as 5%.",
)
@click.option("--step-name", metavar="NAME", help="Default: the steps that take most time in both runs.")
@click.option(
    "--all-runs", is_flag=True, help="Take every run in the two folders, paired in the order of their starts."
)
def compare(
    base: str, new: str, as_json: bool, fail_above: float | None, step_name: str | None, all_runs: bool
) -> None:
    """Say how the steps of NEW differ from those of BASE. The status is 2 on an error.

    Each is a run's folder, a folder of runs (the latest is taken), a torch.profiler trace file, or a folder
    of those. It may be a URL.
    """
    if all_runs:
        with runs.all_opened(base) as bases, runs.all_opened(new) as news:
            found = repeats.compare(bases, news, step_name)
    else:
        with runs.opened([base]) as before, runs.opened([new]) as after:
            found = comparison.compare(before, after, step_name)
    click.echo(json.dumps(msgspec.to_builtins(found), indent=2)) if as_json else view.show(found)
    if fail_above is not None and found.interval is not None and found.interval[0] > fail_above:
        sys.exit(1)
