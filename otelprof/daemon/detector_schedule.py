"""Runs each detector on the exporter's own process, as often as its cost allows."""

import time
from collections.abc import Callable

from otelprof.analysis import detectors
from otelprof.analysis.claims.candidate import Candidate
from otelprof.analysis.detectors import cached, joined
from otelprof.core import log
from otelprof.tables.process import Process

# Each detector takes at most this share of a core.
_CPU_SHARE = 0.0005
_LOGGED = ("regression", "drift", "memory_growth")


class DetectorSchedule:
    """One thread calls `run`. Any may read `cache`, which is replaced and never changed."""

    def __init__(self, logs: bool) -> None:
        self._logs = logs
        self._found: dict[str, list[Candidate]] = {cached.name_of(find): [] for find in detectors.OF_PROCESS}
        self._due = dict.fromkeys(self._found, 0.0)
        # The detectors that have not seen the latest rows.
        self._behind = set(self._found)
        self._logged: set[str] = set()
        self._has_new_kind = False
        self.cache = cached.as_cache(dict(self._found))

    def resume(self, process: Process) -> None:
        """What an earlier exporter has logged is not logged again."""
        for name in self._found:
            self._logged.update(
                found.subject for found in cached.stored(process, name, list[Candidate]) or ()
            )

    def take_new_kind(self) -> bool:
        """Whether a new kind of finding has appeared since the last call."""
        has_new_kind, self._has_new_kind = self._has_new_kind, False
        return has_new_kind

    def run(self, snapshot: Callable[[], Process], has_new_rows: bool, is_last: bool) -> None:
        if has_new_rows or is_last:
            self._behind = set(self._found)
        if not self._behind:
            return
        process, has_new_kind = snapshot(), False
        for find in detectors.OF_PROCESS:
            name = cached.name_of(find)
            if name in self._behind and (is_last or time.monotonic() >= self._due[name]):
                self._behind.remove(name)
                began, known = time.thread_time(), {found.kind for found in self._found[name]}
                self._found[name] = cached.run_contained(find, process)
                self._due[name] = time.monotonic() + (time.thread_time() - began) / _CPU_SHARE
                has_new_kind |= any(found.kind not in known for found in self._found[name])
                self._log(self._found[name], process)
                # One detector may ask what another has found.
                process.cache = cached.as_cache(dict(self._found))
        self.cache = cached.as_cache({**self._found, joined.CACHE_KEY: joined.to_cache(process)})
        self._has_new_kind |= has_new_kind

    def _log(self, candidates: list[Candidate], process: Process) -> None:
        rank = f"rank {process.rank}: " if process.world_size > 1 else ""
        for found in candidates:
            # One change can look sudden at first and gradual later, so it is known by its subject.
            is_news = found.kind in _LOGGED and found.subject not in (*self._logged, "collective")
            if self._logs and is_news:
                self._logged.add(found.subject)
                log.say(rank + found.title)
