"""What a job pays for `OTELPROF=1`, while it exports and is scraped every 5 s."""

import functools
import socket

from benchmarks import harness, peers, twins, workloads

# Long enough for exporters to start and send the first steps.
_WARM_UP_ROUNDS = 10


def _jobs():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        nowhere = f"http://127.0.0.1:{unused.getsockname()[1]}"
    off, on = {"OTELPROF": ""}, {"OTELPROF": "1"}
    down = {**on, "OTEL_EXPORTER_OTLP_ENDPOINT": nowhere, "OTEL_EXPORTER_PROMETHEUS_PORT": "0"}
    plain = {
        "off": off,
        "off again": off,
        "otelprof": on,
        "otelprof, collector down": down,
        "otelprof, without the shortcut": {
            **on,
            "BENCH_NO_SHORTCUT": "1",
            "OTEL_EXPORTER_PROMETHEUS_PORT": "0",
        },
    }
    jobs = {name: (["-m", "benchmarks.job"], variables) for name, variables in plain.items()}
    return jobs | {name: (arguments, off) for name, arguments in peers.installed().items()}


def run(effort):
    for make, steps, rounds in ((workloads.launch_bound, 6, 60), (workloads.transformer, 2, 30)):
        _compare(make, steps, rounds, max(round(25 * effort), 3))


def _compare(make, steps, rounds, launches):
    contenders = {name: functools.partial(twins.launched, *job, make, steps) for name, job in _jobs().items()}
    before = harness.traffic()
    times = twins.compare(contenders, launches, rounds, _WARM_UP_ROUNDS)
    traffic = harness.traffic() - before
    if not (traffic["exports"] and traffic["scrapes"]):
        raise RuntimeError(f"otelprof was not both exporting and scraped: {dict(traffic)}")
    rows = []
    for name in list(times)[1:]:
        baseline = ["off"] if name == "off again" else ["off", "off again"]
        share, low, high = twins.added(times, name, twins.over_all_steps, baseline)
        target = harness.against(100 * share, 1) if name == "otelprof" else ""
        rows.append((name, f"{share:+.2%}", f"{low:+.2%} to {high:+.2%}", target))
    harness.show(
        f"Defaults: {make().name}, {twins.usual(times) / 1e6:.2f} ms, {launches} launches, "
        f"{traffic['scrapes']} scrapes",
        ["contender", "added to a step", "95 % interval", "target, %"],
        rows,
    )
