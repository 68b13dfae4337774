"""What an exporter cannot read in the channel costs only itself."""

import pytest
from support.models import Training

from otelprof import _native


@pytest.fixture(autouse=True)
def _not_strict(monkeypatch):
    monkeypatch.delenv("OTELPROF_STRICT")


def test_unreadable_messages_are_counted_and_later_ones_arrive(record, monkeypatch, capfd):
    # The first is what the channel gives for damaged sizes.
    unreadable = [(b"", b""), (b'{"incident":7}', b""), (b"{}", b"spans")]
    pop = _native.Channel.pop
    monkeypatch.setattr(_native.Channel, "pop", lambda own: unreadable.pop() if unreadable else pop(own))
    with record(max_spans=1) as run:
        Training().run(3)
    assert (len(run.steps), run.dropped) == (3, {("events", "internal_error"): 3})
    assert capfd.readouterr().err.count("internal error") == 1


@pytest.mark.parametrize("slot", ["export_counts", "totals"])
def test_an_exporter_starts_although_a_slot_is_unreadable(slot, record, monkeypatch, capfd):
    unreadable = [b"[1,"]
    read = getattr(_native.Channel, slot)
    monkeypatch.setattr(_native.Channel, slot, lambda own: unreadable.pop() if unreadable else read(own))
    with record(max_spans=1) as run:
        Training().run(3)
    assert len(run.steps) == 3
    assert capfd.readouterr().err.count("internal error") == 1
