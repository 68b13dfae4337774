import argparse
import sys

from benchmarks.real import score

parser = argparse.ArgumentParser(prog="python -m benchmarks.real")
parser.add_argument("names", nargs="*", metavar="NAME", help="programs of the set; default all")
parser.add_argument("--set", choices=score.SETS, default=score.SETS[0])
parser.add_argument("--keep", metavar="FOLDER", help="keeps the runs and the gains there")
parser.add_argument(
    "--reuse", action="append", choices=("runs", "gains"), default=[], help="takes those that the folder has"
)
parser.add_argument("--gains-only", action="store_true", help="measures the edits, and never starts otelprof")
parser.add_argument(
    "--length", type=float, default=score.TRIAL_LENGTH, help="a trial's length, as a share of the program's"
)
arguments = parser.parse_args()
programs = score.programs_of(arguments.set)
if unknown := [name for name in arguments.names if name not in programs]:
    parser.error(f"there is no program {', '.join(unknown)}. The set has {', '.join(programs)}")
if arguments.reuse and not arguments.keep:
    parser.error("--reuse needs the folder that --keep names")
chosen = {name: programs[name] for name in arguments.names or programs}
if failed := score.run(chosen, arguments.keep, arguments.length, arguments.reuse, arguments.gains_only):
    sys.exit(f"These programs failed: {' '.join(failed)}")
