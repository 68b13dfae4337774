"""What is said of a job whose memory grows or runs out, from made-up rows."""

from support.made_up import of_rows, step

from otelprof.analysis.detectors import failures
from otelprof.tables.incidents import Incident
from otelprof.tables.memory import FailedAllocation, Holder, Peak
from otelprof.tables.run import Run
from otelprof.tables.site import Site

MIB = 2**20
LAYER = Site("/job/model.py", 20, "Block.forward")


def test_a_lone_deep_step_with_a_higher_peak_does_not_hide_the_line_that_grows():
    rows = [step(number, {"forward": 10}, device_bytes=(50 + 30 * number) * MIB) for number in range(1, 23)]
    rows[1].kept = LAYER, 16 * MIB
    failed = FailedAllocation("cuda:0", 12 * MIB, 990 * MIB, 1020 * MIB, 4 * MIB, 1024 * MIB)
    process = of_rows(rows, incidents=[Incident("error", "train", 23, 10**13, memory=failed)])
    process.incidents[0].held_before_bytes = 740 * MIB
    process.steps["train"].least_held_bytes = {"cuda:0": 50 * MIB}
    process.steps["train"].peaks = [
        Peak(device="cuda:0", bytes=800 * MIB, holders=[Holder("unknown", 800 * MIB)], step=16)
    ]
    (found,) = failures.find(Run([process]))
    assert "model.py:20 in Block.forward are kept" in found.title
