"""The requests that wait for one sink, and when it is tried again."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from otelprof import log
from otelprof.export.transport import Sink, Undelivered

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5
_BACKLOG_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Request:
    payload: bytes
    spans: int
    # Each destination calls it once, with how many of the spans it lost, and why.
    settle: Callable[[int, str], None]


class Destination:
    """For one thread. Times are monotonic, and `deadline` is infinite until the stop."""

    def __init__(self, name: str, sink: Sink, patience: float) -> None:
        self.sink = sink
        self.has_failed = False
        self.ran_out_of_patience = False
        self._name = name
        self._patience = patience
        self._backlog: deque[Request] = deque()
        self._backlog_bytes = 0
        self._give_up_at = math.inf
        self._pause = _FIRST_PAUSE_SECONDS
        self._own_pause_ends = self._asked_pause_ends = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._backlog

    def add(self, request: Request) -> None:
        self._backlog.append(request)
        self._backlog_bytes += len(request.payload)

    def trim(self) -> None:
        """Between traces, so that a large one does not push out its own beginning."""
        while self._backlog_bytes > _BACKLOG_BYTES:
            self._finish_oldest(self._backlog[0].spans, "queue_full")

    def due(self, deadline: float) -> float:
        if self.is_idle:
            return math.inf
        # A stop cuts our own pause short, but not the one that the collector asked for.
        return max(self._asked_pause_ends, self._own_pause_ends if deadline == math.inf else 0)

    def attempt(self, deadline: float) -> None:
        request = self._backlog[0]
        self._give_up_at = min(self._give_up_at, time.monotonic() + self._patience, deadline)
        try:
            rejected = min(self.sink.send(request.payload), request.spans)
        except Undelivered as failure:
            self.has_failed = True
            warn_undelivered(self._name, failure)
            if failure.retry_after is None or not self._plan_retry(failure.retry_after, deadline):
                self._finish_oldest(request.spans, failure.reason)
            return
        if rejected:
            log.say_once("rejected", f"{self._name} rejected some spans; otelprof_dropped_total counts them")
        self._pause, self._own_pause_ends = _FIRST_PAUSE_SECONDS, 0
        self._finish_oldest(rejected, "rejected")

    def _plan_retry(self, asked: float, deadline: float) -> bool:
        now = time.monotonic()
        self._asked_pause_ends = now + min(asked, self._patience)
        self._own_pause_ends = min(now + self._pause, self._give_up_at)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        was_last_try = deadline != math.inf and not asked
        hopeless = was_last_try or now + asked > self._give_up_at
        self.ran_out_of_patience |= hopeless
        return not hopeless

    def _finish_oldest(self, lost: int, reason: str) -> None:
        request = self._backlog.popleft()
        self._backlog_bytes -= len(request.payload)
        self._give_up_at = math.inf
        request.settle(lost, reason)


def warn_undelivered(name: str, failure: Undelivered) -> None:
    """Once for each kind of failure, whether traces or metrics meet it first."""
    if str(failure):
        lost = "What it refuses" if failure.retry_after is None else "Retrying; what is lost"
        log.say_once(
            f"undelivered {failure.reason}",
            f"cannot export to {name} ({failure}). {lost} "
            "is counted in otelprof_dropped_total. `otelprof doctor` checks the set-up",
        )
