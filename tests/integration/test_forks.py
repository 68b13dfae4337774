"""A forked child runs as it would have, whatever the parent's other threads were doing."""

import os
import socket

from support.jobs import eventually, free_port, targets

# A thread's first op, and its next op after each switch of level, take a lock inside torch.
FORKS = """
import otelprof, select, signal, threading

def first_op():
    x + x

def churn():
    while not done.is_set():
        thread = threading.Thread(target=first_op)
        thread.start()
        thread.join()

x, done = torch.ones(2), threading.Event()
churning = threading.Thread(target=churn, daemon=True)
churning.start()
for number in range(int(sys.argv[1])):
    with otelprof.step("forking"):
        threading.Thread(target=first_op).start()
        if (child := os.fork()) == 0:
            x + x
            thread = threading.Thread(target=first_op)
            thread.start()
            thread.join()
            if number % 50 == 0:
                with otelprof.step("child"):
                    otelprof.stop()
            os._exit(0)
    if not select.select([ended := os.pidfd_open(child)], [], [], 30)[0]:
        os.kill(child, signal.SIGKILL)
    os.close(ended)
    assert os.waitpid(child, 0)[1] == 0, f"child {number} hung"
done.set()
churning.join()
"""


def test_no_child_hangs_while_new_threads_run_ops_and_levels_switch(job):
    forks = int(os.environ.get("FORKS", 200))
    job.run("python", job.script(FORKS), str(forks), OTELPROF_BUDGET="20%", OTELPROF_SLOW_FACTOR=1e6)
    (parent,) = (each["steps"]["forking"] for each in job.processes if "forking" in each["steps"])
    assert parent["steps"] == forks
    assert parent["sampled"]["ops"] > 0


def test_a_child_whose_parent_held_torchs_lock_runs_unrecorded(job):
    job.python("""
        import otelprof, otelprof._native

        otelprof._native.Probe.may_observe = lambda _: False
        if (child := os.fork()) == 0:
            train(range(3))
            otelprof.stop()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        """)
    (line,) = job.said
    assert "forked while another thread" in line


def test_a_forked_child_records_for_itself_and_frees_the_port(job):
    port = free_port()
    parent = job.start(
        "python",
        job.script("""
        train(until("fork"))
        if os.fork() == 0:
            train(range(3))
            list(until("end"))
        """),
        OTEL_EXPORTER_PROMETHEUS_PORT=port,
    )
    eventually(lambda: targets(job.out))
    job.touch("fork")
    parent.wait()
    (child,) = eventually(lambda: targets(job.out))
    if child != f"127.0.0.1:{port}":
        socket.create_server(("127.0.0.1", port)).close()
    job.touch("end")
    job.finish(parent)
    assert len({process["pid"] for process in job.processes}) == 2


def test_children_of_multiprocessing_run_as_without_it(job):
    job.python("""
        import multiprocessing, pickle

        class Worker(multiprocessing.Process):
            def run(self):
                pickle.dumps({name: value for name, value in vars(self).items() if name != "_config"})

        for child in Worker(), multiprocessing.Process(target=[].append, args=(1,)):
            child.start()
            child.join()
            assert child.exitcode == 0
        """)
    assert job.stderr == ""
