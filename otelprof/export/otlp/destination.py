"""Sends requests to one sink on a thread of its own, with a bounded backlog and retries."""

import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from otelprof.core import log
from otelprof.export.otlp.transport import Sink, Undelivered, out_of_traces

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 5
_LAST_PAUSE_SECONDS = 0.5
_BACKLOG_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Request:
    payload: bytes
    # What it counts for in a backlog, in bytes.
    weight: int
    spans: int
    # Each destination calls it once, with how many of the spans it lost, and why.
    finish: Callable[[int, str], None]


class Destination:
    """`changed` guards the requests. Whoever removes one calls its `finish`, outside the lock."""

    def __init__(
        self, name: str, sink: Sink, retry_seconds: float, changed: threading.Condition, items: str = "spans"
    ) -> None:
        self._name = name
        self._items = items
        self._sink = sink
        self._retry_seconds = retry_seconds
        self._changed = changed
        self._backlog: deque[Request] = deque()
        self._backlog_bytes = 0
        self._sending: Request | None = None
        # The reason why the last attempt failed, if it did.
        self._last_failure = ""
        self._timed_out = False
        self._stopping = threading.Event()
        self._deadline = math.inf
        self._persists = False
        self._thread = threading.Thread(target=self._run, name="otelprof-send", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        return self._sending is None and not self._backlog

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    @property
    def has_given_up(self) -> bool:
        return self._timed_out or not self._thread.is_alive()

    def add(self, request: Request) -> None:
        with self._changed:
            self._backlog.append(request)
            self._backlog_bytes += request.weight
            self._changed.notify_all()

    def trim(self) -> None:
        """Between traces, so that a large one does not push out its own beginning."""
        evicted = []
        with self._changed:
            while self._backlog_bytes > _BACKLOG_BYTES:
                evicted.append(self._take_oldest())
        for request in evicted:
            request.finish(request.spans, "queue_full")

    def begin_close(self, deadline: float, persist: bool) -> None:
        """After the last `add`.

        Each request gets one more try, or more with `persist` or if the collector asks.
        """
        with self._changed:
            self._deadline, self._persists = deadline, persist
            self._stopping.set()
            self._changed.notify_all()

    def close(self) -> None:
        """After `begin_close`. What has not been sent by its deadline is counted as dropped."""
        self._thread.join(self._deadline - time.monotonic())
        with self._changed:
            unsent = [request for request in (self._sending, *self._backlog) if request]
            self._sending = None
            self._backlog.clear()
        for request in unsent:
            request.finish(request.spans, self._last_failure or "shutdown")
        if unsent and not self._last_failure:
            spans = sum(request.spans for request in unsent)
            log.say(f"{spans:,} {self._items} are lost: {self._name} did not take them in time for the stop")

    def _take_oldest(self) -> Request:
        self._backlog_bytes -= self._backlog[0].weight
        return self._backlog.popleft()

    def _run(self) -> None:
        with log.contained(f"exporting {self._items}"), out_of_traces():
            try:
                while (request := self._next()) and (outcome := self._deliver(request)):
                    with self._changed:
                        still_ours, self._sending = self._sending is not None, None
                        self._changed.notify_all()
                    if still_ours:
                        request.finish(*outcome)
            finally:
                self._sink.close()

    def _next(self) -> Request | None:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog or self._stopping.is_set())
            if self._backlog:
                self._sending = self._take_oldest()
                self._changed.notify_all()
            return self._sending

    def _deliver(self, request: Request) -> tuple[int, str] | None:
        """The spans lost, and why. `None` if there is no time left before the stop's deadline."""
        give_up_at = time.monotonic() + self._retry_seconds
        pause = _FIRST_PAUSE_SECONDS
        while time.monotonic() < self._deadline:
            last_try = self._stopping.is_set()
            try:
                return self._attempt(request), "rejected"
            except Undelivered as failure:
                # `close` has already counted it as dropped.
                if time.monotonic() >= self._deadline:
                    break
                self._last_failure, asked = failure.reason, failure.retry_after
                warn_undelivered(self._name, failure)
            if last_try and self._persists and asked == 0:
                asked = _LAST_PAUSE_SECONDS
            if asked is None or (last_try and not asked):
                return request.spans, self._last_failure
            not_before = time.monotonic() + asked
            self._stopping.wait(min(asked + jittered(pause), self._retry_seconds))
            if max(not_before, time.monotonic()) > give_up_at:
                self._timed_out = True
                return request.spans, self._last_failure
            if not_before > self._deadline:
                break
            # A stop cuts our own pause short, but not the one that the collector asked for.
            time.sleep(max(not_before - time.monotonic(), 0))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        return None

    def _attempt(self, request: Request) -> int:
        try:
            rejected = min(self._sink.send(request.payload), request.spans)
        except Undelivered:
            raise
        except Exception as error:
            # One odd request must not end the thread that sends all the others.
            raise Undelivered("refused", type(error).__name__) from None
        self._last_failure = ""
        if rejected:
            log.say_once(
                "rejected", f"{self._name} rejected some {self._items}; otelprof_dropped_total counts them"
            )
        return rejected


def jittered(seconds: float) -> float:
    """So that ranks which failed together do not all return together. It leaves the job's generator alone."""
    return seconds * random.SystemRandom().uniform(0.5, 1.5)


def warn_undelivered(name: str, failure: Undelivered) -> None:
    """Once for each kind of failure, whether traces or metrics meet it first."""
    if str(failure):
        lost = "What it refuses" if failure.retry_after is None else "Retrying; what is lost"
        log.say_once(
            f"undelivered {failure.reason}",
            f"cannot export to {name} ({failure}). {lost} is counted in otelprof_dropped_total. `otelprof "
            "doctor` checks the set-up",
        )
