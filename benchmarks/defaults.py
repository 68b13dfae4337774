"""What a job pays for otelprof's defaults, while it exports and is scraped every 5 s."""

import contextlib
import functools
import random
import statistics

import otelprof
from benchmarks import harness, workloads


@contextlib.contextmanager
def defaults(workload):
    with otelprof.profile():
        # Which steps are recorded follows from their numbers, so each turn gets others.
        otelprof.set_step(random.randrange(10**9))
        yield workload.step


@contextlib.contextmanager
def off(workload):
    yield workload.step


def run(effort):
    contenders = {"off": off, "off again": off, "otelprof": defaults}
    # The warm-up outlasts the export of the early steps, which a job pays for only once.
    for workload, warm_up, steps, rounds in (
        (workloads.launch_bound(), 100, 60, 150),
        (workloads.transformer(), 18, 12, 120),
    ):
        _compare(workload, contenders, warm_up, steps, max(round(rounds * effort), 3))


def _compare(workload, contenders, warm_up, steps, rounds):
    def turn(contender):
        with contender(workload) as step:
            # The mean, because the cost is in the few steps that are recorded.
            return statistics.fmean(harness.step_times(step, warm_up, steps))

    times = harness.take_turns({name: functools.partial(turn, each) for name, each in contenders.items()}, rounds)
    base = times.pop("off")
    rows = []
    for name, each in times.items():
        ratios = [on / without - 1 for on, without in zip(each, base, strict=True)]
        share, low, high = harness.median_with_interval(ratios)
        target = harness.against(100 * share, 1) if name == "otelprof" else ""
        rows.append((name, f"{share:+.2%}", f"{low:+.2%} to {high:+.2%}", f"{sum(each) / sum(base) - 1:+.2%}", target))
    harness.show(
        f"Defaults: {workload.name}, {statistics.median(base) / 1e6:.2f} ms, {rounds} rounds of {steps} steps",
        ["contender", "added, median round", "95 % interval", "added, all rounds", "target, %"],
        rows,
    )
