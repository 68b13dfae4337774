"""Whatever the collector does, the job runs on and every span is accounted for."""

import subprocess

import pytest
from support.jobs import eventually, free_port, program, scrape, targets, total
from support.receivers import GrpcReceiver, HttpReceiver, Reply

SECRET = "s3cret"
ROUNDS = """
import otelprof

for number in range(int(sys.argv[1])):
    list(until(f"round{number}"))
    with otelprof.step(attributes={"round": number}):
        pass
list(until("end"))
"""
SETTINGS = {
    "OTELPROF_KEEP": "all",
    "OTELPROF_MAX_SPANS": 1,
    "OTEL_EXPORTER_OTLP_HEADERS": f"authorization={SECRET},malformed {SECRET}",
    "OTEL_EXPORTER_OTLP_TIMEOUT": 1000,
}
both = pytest.mark.parametrize("kind", [HttpReceiver, GrpcReceiver], ids=["http", "grpc"])


@both
@pytest.mark.long
def test_each_fault_in_turn(kind, job):
    # Each is the replies to one span, and what becomes of it.
    faults = [
        ([Reply(429, retry_after=1)], "exported"),
        ([Reply(503, retry_after=1), Reply(503)], "exported"),
        ([Reply(hang=True)], "exported"),
        ([Reply(delay=0.3)], "exported"),
        ([Reply(400)], "refused"),
        ([Reply(413)], "refused"),
        ([Reply(307)], "refused"),
        ([Reply(rejected=1)], "rejected"),
    ]
    port = free_port()
    process = job.start(
        "python", job.script(ROUNDS), str(len(faults) + 2), **SETTINGS, **kind(port).variables
    )
    job.touch("round0")
    (address,) = eventually(lambda: targets(job.out))

    def count(fate):
        if fate == "exported":
            return total(scrape(address), "otelprof_exported_spans_total")
        return total(scrape(address), "otelprof_dropped_total", what="spans", reason=fate)

    # It is down at first, and then restarts.
    assert any("cannot export" in line for line in iter(process.stderr.readline, ""))
    with kind(port) as receiver:
        eventually(lambda: count("exported") == 1)
    job.touch("round1")
    with kind(port) as receiver:
        eventually(lambda: count("exported") == 2)
        for number, (replies, fate) in enumerate(faults, 2):
            before, attempts = count(fate), receiver.attempts
            receiver.replies.extend(replies)
            job.touch(f"round{number}")
            eventually(lambda: count(fate) == before + 1)  # noqa: B023
            assert fate == "exported" or receiver.attempts == attempts + 1
        job.touch("end")
        job.finish(process)
    (totals,) = job.processes
    assert totals["exported_spans"] + sum(n for _, _, n in totals["dropped"]) == len(faults) + 2
    assert receiver.headers["authorization"] == SECRET
    assert (SECRET in job.stderr, len(job.stderr.splitlines()) <= 4) == (False, True), job.stderr


@both
@pytest.mark.long
def test_a_collector_that_never_answers_costs_bounded_memory_and_lets_the_job_exit(kind, job):
    with kind() as receiver:
        receiver.usual = Reply(hang=True)
        job.python(
            """
            import otelprof, resource

            def peak():
                return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

            otelprof.start(keep="all", max_spans=1)
            before = peak()
            for number in range(20_000):
                with otelprof.step(attributes={"padding": "x" * 8000}):
                    time.sleep(0.005 * (number % 100 == 0))
            print(peak() - before)
            """,
            OTELPROF=None,
            OTEL_METRICS_EXPORTER="otlp",
            **receiver.variables,
        )
    (totals,) = job.processes
    assert float(job.stdout) < 64
    assert totals["steps"]["train"]["steps"] == 20_000
    # The few beyond those are findings.
    assert 20_000 <= sum(n for what, _, n in totals["dropped"] if what == "spans") < 20_020


@both
def test_tls(kind, job):
    files = job.folder / "certificate.pem", job.folder / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [program("openssl"), *request.split(), "-out", files[0], "-keyout", files[1]],
        check=True,
        capture_output=True,
    )
    with kind(tls=files) as receiver:
        variables = {**SETTINGS, **receiver.variables, "REQUESTS_CA_BUNDLE": None, "CURL_CA_BUNDLE": None}
        job.python("train(range(2))", **variables)
        assert (receiver.steps, "cannot export" in job.stderr, SECRET in job.stderr) == ([], True, False)
        job.python("train(range(2))", **variables, OTEL_EXPORTER_OTLP_CERTIFICATE=files[0])
    assert (len(receiver.steps), receiver.headers["authorization"], SECRET in job.stderr) == (
        2,
        SECRET,
        False,
    )
