"""What a job with steps of about 50 ms pays for `OTELPROF=1`, while it exports and is scraped every 5 s."""

import functools

from benchmarks import copies, harness, peers, workloads

_ROUNDS = 40
# Long enough for the exporter to start and send the first steps.
_WARM_UP_ROUNDS = 4


def run(effort):
    off, on = {"OTELPROF": ""}, {"OTELPROF": "1"}
    jobs = {
        name: (["-m", "benchmarks.job"], variables)
        for name, variables in {"off": off, "off again": off, "otelprof": on}.items()
    }
    jobs |= {name: (arguments, off) for name, arguments in peers.installed().items()}
    contenders = {
        name: functools.partial(copies.launched, *job, workloads.large_transformer, 1)
        for name, job in jobs.items()
    }
    launches, before = max(round(8 * effort), 3), harness.traffic()
    times = copies.compare(contenders, launches, _ROUNDS, _WARM_UP_ROUNDS)
    traffic = harness.traffic() - before
    if not (traffic["exports"] and traffic["scrapes"]):
        raise RuntimeError(f"otelprof was not both exporting and scraped: {dict(traffic)}")
    rows = []
    for name in list(times)[1:]:
        share, low, high = copies.added(times, name, ["off"] if name == "off again" else ["off", "off again"])
        target = harness.against(100 * share, 0.5) if name == "otelprof" else ""
        rows.append((name, f"{share:+.2%}", f"{low:+.2%} to {high:+.2%}", target))
    harness.show(
        f"Defaults: steps of {copies.usual(times) / 1e6:.0f} ms, {launches} launches, "
        f"{traffic['scrapes']} scrapes",
        ["contender", "added to a step", "95 % interval", "target, %"],
        rows,
    )
