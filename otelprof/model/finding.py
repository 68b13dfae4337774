from msgspec import Struct


class Finding(Struct, kw_only=True):
    """One thing that is wrong with a run, and what to do about it."""

    kind: str
    # One sentence with figures.
    title: str
    advice: str
    # What mending it would save, as a share of the run after start-up.
    share: float | None = None
    # The first and the last.
    steps: tuple[int, int] | None = None
    ranks: list[int] = []
    trace_id: str | None = None
    # What it blames: a cause, a phase, a function or a setting. Findings that blame the same are merged.
    subject: str = ""
