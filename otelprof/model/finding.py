from msgspec import Struct, structs

from otelprof.model.totals import Longest


class Finding(Struct, kw_only=True):
    """One thing that is wrong with a run, and what to do about it."""

    kind: str
    # One sentence with figures.
    title: str
    advice: str
    # What mending it would save, as a share of the run after start-up, if that can be measured.
    share: float | None = None
    # The first and the last.
    steps: tuple[int, int] | None = None
    ranks: list[int] = []
    trace_id: str | None = None
    # What it blames: a cause, a phase, a function or a setting.
    subject: str = ""
    site: str | None = None
    # Of its best evidence, within that trace if it was kept.
    interval_unix_ns: tuple[int, int] | None = None
    # Of the steps that it is about, and of the op or kernel that it names. Each may be empty.
    step_name: str = ""
    blamed: str = ""


class Found(Finding, kw_only=True):
    """A finding before it is set against the others. These fields say which time its share claims."""

    # The steps' name, and a phase or a reason for waiting. Each is empty for any.
    name: str = ""
    place: str = ""
    # `usual` or `slow` if it is in no others, and how many steps it is in, unless that is all.
    outcome: str = ""
    count: int = 0
    # 0 if it has ended the run.
    ends_run_in_ns: float | None = None

    def shown_by(self, evidence: Longest) -> "Found":
        start, end = evidence.start_unix_ns, evidence.end_unix_ns
        if end <= start:
            return self
        return structs.replace(self, trace_id=evidence.trace_id or None, interval_unix_ns=(start, end))
