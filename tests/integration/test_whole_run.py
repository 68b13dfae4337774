"""The time outside steps, in real jobs."""

import signal

from support import account
from support.jobs import eventually

from otelprof.ingest.stored import folders


def functions_in(summary, part):
    return {line["site"].split()[-1] for line in summary["run_lines"].get(part, []) if line["site"]}


def test_a_job_that_is_killed_before_its_first_step_says_where_it_was(job):
    script = job.script("""
        def read_corpus():
            time.sleep(1)
        def first_batch():
            time.sleep(600)
        read_corpus()
        train(first_batch() for _ in range(1))
    """)
    process = job.start("python", script)
    eventually(lambda: list(job.out.glob("*/*.summary.json")))
    process.send_signal(signal.SIGTERM)
    job.finish(process, status=-signal.SIGTERM)
    eventually(lambda: job.summary["findings"])
    summary = job.summary
    assert summary["findings"][0]["kind"] == "died"
    assert "That was in start-up" in summary["verdict"]
    # The first of these ran before any op.
    assert {"read_corpus", "first_batch"} <= functions_in(summary, "start_up")


def test_a_wait_inside_a_request_s_span_is_work_and_one_outside_is_not(job):
    job.python("""
        from opentelemetry.sdk.trace import TracerProvider
        tracer, model = TracerProvider().get_tracer("server"), torch.nn.Linear(4, 4)
        def accept():
            time.sleep(0.1)
        def download():
            time.sleep(0.1)
        for _ in range(15):
            accept()
            with tracer.start_as_current_span("request"), torch.no_grad():
                download()
                model(torch.ones(2, 4))
    """)
    run = folders.latest(job.out)
    summary = account.check(run)
    assert abs(account.life_in_profile(run.first) - 1) < 0.005
    assert summary.request_ns["p50"] >= 10**8
    seen = {(line.site.function, line.activity) for line in run.first.run_lines["between_steps"]}
    assert {("download", "blocked"), ("accept", "wait")} <= seen


def test_what_follows_the_loop_of_a_job_that_finishes_is_no_stall(job):
    job.python("train(range(3))\ntime.sleep(1.5)", OTELPROF_STALL_AFTER="500ms")
    # A slow machine may stall the job within its loop.
    stalls = [finding for finding in job.summary["findings"] if finding["kind"] == "stalled"]
    assert not [finding for finding in stalls if finding["steps"] == [3, 3]]
