"""The profile of real jobs, against their own clocks."""

import asyncio
import time

import pytest
from support import account
from support.models import Training

import otelprof
from otelprof.ingest.stored import folders


def nested_steps():
    for _ in range(3):
        with otelprof.step("outer"):
            time.sleep(0.01)
            # The recorder remembers fewer steps than this one by one.
            for _ in range(400):
                with otelprof.step("inner"):
                    time.sleep(0.0002)


def marked_steps_within_training():
    training = Training()
    for _ in range(20):
        with otelprof.step("load"):
            time.sleep(0.01)
        training.run(1)


def requests_that_take_turns():
    async def serve():
        for _ in range(10):
            with otelprof.step("request"):
                await asyncio.sleep(0.02)

    async def serve_many():
        await asyncio.gather(*(serve() for _ in range(8)))

    asyncio.run(serve_many())


@pytest.mark.parametrize("work", [nested_steps, marked_steps_within_training, requests_that_take_turns])
def test_time_that_steps_of_one_thread_share_counts_once(record, work):
    with record(level="auto", keep="auto") as run:
        began = time.monotonic_ns()
        work()
        worked_ns = time.monotonic_ns() - began
    stored = folders.latest(run.folder)
    account.check(stored)
    assert account.life_in_profile(stored.first) == pytest.approx(1, abs=0.005)
    assert sum(row.cost.host_ns for row in stored.first.profile.rows()) > worked_ns
