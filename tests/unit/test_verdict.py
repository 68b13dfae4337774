"""Which finding is the verdict, and how durations are worded."""

import pytest
from support.made_up import made_up, slow_step

from otelprof.analysis.summary import of_run
from otelprof.analysis.wording import duration
from otelprof.tables.run import Run


@pytest.mark.parametrize(
    ("lost_ms", "verdict"), [(150, "Slow steps cost under 2% of the run."), (300, "Step 50 was slow")]
)
def test_a_finding_under_two_percent_of_the_run_is_listed_but_is_no_verdict(lost_ms, verdict):
    summary = of_run.analyse(Run([made_up({"forward": 100}, [slow_step(50, lost_ms, "gc")])]))
    assert summary.verdict.startswith(verdict)
    assert [finding.kind for finding in summary.findings] == ["slow_steps"]


def test_durations_go_from_microseconds_to_days():
    seconds = 6e-5, 0.9996, 150, 2328, 5 * 3600, 6.5 * 86_400
    worded = [duration(value * 1e9) for value in seconds]
    assert worded == ["60 us", "1.0 s", "150 s", "39 min", "5.0 h", "6.5 days"]
