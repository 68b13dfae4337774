"""What is said of a job whose memory grows or runs out, from made-up rows."""

import pytest
from support.made_up import of_rows, step

from otelprof.analysis.detectors import failures, memory, memory_growth
from otelprof.analysis.summary import findings
from otelprof.tables.devices import DeviceMemory
from otelprof.tables.incidents import Incident
from otelprof.tables.memory import Calls, FailedAllocation, Holder, HostMemory, Kept, Peak, Point
from otelprof.tables.run import Run
from otelprof.tables.site import Site

MIB = 2**20
LAYER = Site("/job/model.py", 20, "Block.forward")
LOOP = Site("/job/train.py", 31, "main")
FULL = FailedAllocation("cuda:0", 12 * MIB, 990 * MIB, 1020 * MIB, 4 * MIB, 1024 * MIB)


def peak_of(device, resting_mib, scaling_mib):
    resting, scaling = resting_mib * MIB, scaling_mib * MIB
    return Peak(
        device=device,
        bytes=resting + scaling,
        holders=[Holder("parameters", resting), Holder("activations", scaling)],
        step=2,
        input_shape="[8, 16]",
        curve=[Point(0, [resting, 0, 0, 0, 0, 0], 0), Point(1, [resting, 0, 0, scaling, 0, 0], scaling)],
    )


def failing(rows, failed=FULL, held_before_mib=50, **of_incident):
    incident = Incident("error", "train", len(rows) + 1, 10**13, memory=failed, **of_incident)
    incident.held_before_bytes = held_before_mib * MIB
    process = of_rows(rows, incidents=[incident])
    process.steps["train"].least_held_bytes = {"cuda:0": 50 * MIB}
    process.steps["train"].peaks = [peak_of("cuda:0", 50, 100)]
    (found,) = failures.find(Run([process]))
    return found


def usual_rows():
    return [step(number, {"forward": 10}, input_shape="[8, 16]") for number in range(1, 23)]


@pytest.mark.parametrize("has_graph", [False, True])
def test_a_leak_that_ends_a_job_has_its_line_and_detach_is_only_for_graphs(has_graph):
    rows = usual_rows()
    rows[1].kept = Kept(LAYER, 6 * MIB, device="cuda:0", total_bytes=30 * MIB, has_graph=has_graph)
    found = failing(rows, held_before_mib=740)
    assert "grown by 690.0 MiB: tensors from model.py:20 in Block.forward are kept" in found.title
    assert (found.site, "detach" in found.advice) == (LAYER, has_graph)


def test_the_hosts_tensors_do_not_explain_a_devices_growth():
    rows = usual_rows()
    rows[1].kept = Kept(LAYER, 30 * MIB, device="cpu", total_bytes=30 * MIB)
    assert "model.py" not in failing(rows, held_before_mib=740).title


@pytest.mark.parametrize(
    ("phase", "calls", "advice"),
    [
        ("eval", Calls(40, "[8, 16]", "[8, 16]"), "Reduce each batch's outputs"),
        ("eval", Calls(40, "[8, 16]", "[8, 16]", with_grad=True), "torch.no_grad()"),
        ("eval", Calls(40, "[8, 16]", "[8, 512]"), "Evaluate with smaller batches"),
        ("eval", Calls(0, "", "[8, 16]"), "Evaluate with smaller batches"),
        ("forward", Calls(40, "[8, 16]", "[8, 16]", with_grad=True), "accumulate gradients"),
        ("optimizer", None, "a smaller batch will not do"),
    ],
)
def test_the_advice_follows_from_the_moment_of_the_failure(phase, calls, advice):
    found = failing(usual_rows(), phase=phase, calls=calls, input_shape="[8, 16]")
    assert advice in found.advice
    assert "940.0 MiB" in found.title
    assert "step 2" not in found.title


def test_a_smaller_batch_is_not_advised_on_a_host_where_that_batch_had_fitted():
    found = failing(usual_rows(), FailedAllocation("cpu", MIB), phase="forward", input_shape="[8, 16]")
    assert "what has grown" in found.advice


@pytest.mark.parametrize(("counted_mib", "largest"), [(150, 76), (900, None)])
def test_the_largest_batch_is_given_only_if_the_recorded_step_explains_the_peak(counted_mib, largest):
    process = of_rows(
        usual_rows(), device_memory={"cuda:0": DeviceMemory(0, 0, counted_mib * MIB, 1000 * MIB)}
    )
    process.steps["train"].peaks = [peak_of("cuda:0", 50, 100)]
    assert [peak.largest_batch for peak in memory.of_process(process)] == [largest]


def growing_host(free_mib=10_000, allocated_mib=None, rank=0, **of_steps):
    """It gains 1 MiB in each of 200 steps. The memory is allocated as it is used, unless a size is given."""
    rows = [
        step(
            number,
            {"forward": 10},
            resident_bytes=(500 + number) * MIB,
            mapped_bytes=(allocated_mib or 900 + number) * MIB,
            backward_passes=1,
            **of_steps,
        )
        for number in range(1, 201)
    ]
    for row in rows:
        row.end_unix_ns = row.number * row.time_ns
    host = HostMemory(700 * MIB, 700 * MIB, 1100 * MIB, 900 * MIB)
    return of_rows(rows, free_host_bytes=free_mib * MIB, host_memory=host, rank=rank)


@pytest.mark.parametrize(
    ("job", "advice"),
    [
        ({}, "a list, a dict or a cache"),
        ({"allocated_mib": 5000}, None),
        ({"allocated_mib": 750, "free_mib": 100}, None),
        ({"allocated_mib": 5000, "free_mib": 100}, "Allocate a smaller buffer"),
        ({"no_grad_passes": 4}, None),
        ({"no_grad_passes": 4, "free_mib": 100}, "a limit that fits"),
        ({"no_grad_passes": 4, "sums_graphs_at": LOOP}, "detach() or item() to that sum"),
    ],
)
def test_a_buffer_that_is_filling_is_no_leak_until_it_is_a_danger(job, advice):
    found = list(memory_growth.find(growing_host(**job)))
    assert [advice in finding.advice for finding in found] == ([True] if advice else [])


@pytest.mark.parametrize(
    ("temporary_mib", "free_mib", "count"), [(2, 10_000, 1), (50, 10_000, 0), (50, 900, 1)]
)
def test_growth_with_no_cause_must_exceed_the_gaps_that_malloc_may_leave(temporary_mib, free_mib, count):
    process = growing_host(free_mib)
    process.steps["train"].peaks = [peak_of("cpu", 10, temporary_mib)]
    assert len(list(memory_growth.find(process))) == count


@pytest.mark.parametrize(
    ("cause", "free_mib", "kinds"),
    [("memory", 10_000, ["died"]), ("unknown", 0, ["died"]), ("unknown", 10_000, ["died", "memory_growth"])],
)
def test_a_kill_that_follows_growth_is_one_finding_for_all_ranks(cause, free_mib, kinds):
    kept = Kept(LOOP, MIB, device="cpu", total_bytes=MIB)
    killed, other = (growing_host(free_mib, rank=rank, kept=kept) for rank in range(2))
    killed.incidents = [Incident("died", "train", 201, 10**13, cause=cause, signal="SIGKILL")]
    found = findings.of_run(Run([killed, other]))
    assert [finding.kind for finding in found] == kinds
    assert "tensors from train.py:31 in main are kept" in found[-1].title
