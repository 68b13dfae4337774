"""Who has taken a job's cores, and the advice that follows."""

import os
import subprocess
import sys

import pytest
from support.made_up import MS, made_up

from otelprof.analysis.detectors import host
from otelprof.daemon import core_use


@pytest.mark.parametrize(
    ("known", "taker", "advice"),
    [
        ({"threads": 8, "threads_a_rank": 8}, "torch runs 8 threads on 2 cores", "to 2, from 8"),
        (
            {"threads": 8, "threads_a_rank": 4, "ranks_on_host": 2, "cores_taken_ns": {"ranks": 9}},
            "torch runs 8 threads on 2 cores",
            "to 1, from 4",
        ),
        ({"threads": 4, "ranks_on_host": 4}, "4 ranks on this host share 2 cores", "Run fewer ranks"),
        (
            {"threads": 4, "ranks_on_host": 4, "cores_taken_ns": {"ranks": 9, "others": 2}},
            "4 ranks on this host share 2 cores",
            "Run fewer ranks",
        ),
        (
            {"threads": 8, "loader_workers": 4, "cores_taken_ns": {"children": 99, "threads": 1}},
            "own DataLoader workers",
            "cheaper to load",
        ),
        ({"cores_taken_ns": {"children": 9, "others": 2}}, "that the job has started", "Start fewer"),
        ({"cores_taken_ns": {"threads": 9, "others": 2}}, "other threads", "its own pools"),
        ({"cores_taken_ns": {"children": 2, "others": 9}}, "outside the job", "cores of its own"),
        # Each rank is bound to two cores of its own.
        (
            {
                "threads": 16,
                "threads_a_rank": 2,
                "ranks_on_host": 8,
                "cores_taken_ns": {"threads": 5, "others": 9},
            },
            "outside the job",
            "cores of its own",
        ),
    ],
)
def test_the_advice_follows_who_has_the_cores(known, taker, advice):
    waiting = {"waits_ns": {"core": 50 * MS}}
    (finding,) = host.find(
        made_up({"forward": 100}, of_each_step=waiting, **{"threads": 1, "cores": 2} | known)
    )
    assert taker in finding.title
    assert advice in finding.advice


def test_other_containers_are_not_blamed_for_the_quota():
    waiting = {"waits_ns": {"quota": 50 * MS}}
    taken = {"others": 99, "children": 5}
    (finding,) = host.find(made_up({"forward": 100}, of_each_step=waiting, cores=2, cores_taken_ns=taken))
    assert "that the job has started" in finding.title
    assert "CPU limit" in finding.advice


def test_what_the_job_has_not_used_of_its_cores_went_to_others():
    earlier = core_use.Reading(1000, {1: 100, 2: 10}, {3: 50, 4: 70}, {5: 0})
    later = core_use.Reading(2000, {1: 400, 2: 40}, {3: 150, 6: 20}, {5: 200})
    taken = core_use.taken_between(earlier, later)
    assert taken == {"threads": 30, "children": 120, "ranks": 200, "others": 350}


def test_a_childs_time_is_read_from_the_kernel():
    spin = "import time\nwhile time.process_time() < 0.2: pass\nprint(flush=True)\ninput()"
    with subprocess.Popen(
        [sys.executable, "-S", "-c", spin], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        reading = core_use.read(os.getpid(), 1)
        child.communicate(b"\n")
    assert reading.children[child.pid] >= 150 * MS
