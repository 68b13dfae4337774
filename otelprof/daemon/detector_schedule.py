"""Runs each detector on the exporter's own process, as often as its cost allows."""

import time
from collections.abc import Callable, Iterable

from otelprof.analysis import detectors
from otelprof.analysis.claims.candidate import Candidate, Finding
from otelprof.analysis.detectors import cached, joined
from otelprof.core import log
from otelprof.tables.process import Cache, Process

# In a long run, each detector takes at most this share of a core.
_CPU_SHARE = 0.0003
# A costly detector waits no longer than the age of the run, or this if the run is younger.
_LONGEST_EARLY_WAIT_SECONDS = 300
_LOGGED = ("regression", "drift", "memory_growth")


class DetectorSchedule:
    """One thread calls `note_new_facts` and `run`. Any may call the rest."""

    def __init__(self, logs: bool, earlier: Iterable[Finding]) -> None:
        """`earlier` has the findings of an exporter that died, which are not logged again."""
        self._logs = logs
        self._began = time.monotonic()
        self._found: dict[str, list[Candidate]] = {cached.name_of(find): [] for find in detectors.OF_PROCESS}
        self._due = dict.fromkeys(self._found, 0.0)
        self._logged = {found.subject for found in earlier if found.kind in _LOGGED}
        self._has_new_kind = False
        # Other threads read these two, so they are replaced and never changed.
        self._cache = cached.as_cache(dict(self._found))
        # The keys of the cache whose entries are older than the latest facts.
        self._behind = frozenset(self._found)

    def latest_cache(self) -> Cache:
        """What each detector found when it last ran."""
        return self._cache

    def current_cache(self) -> Cache:
        """Only the entries that cover the latest facts. A reader derives the others."""
        behind, cache = self._behind, self._cache
        return Cache(cache.version, {key: each for key, each in cache.entries.items() if key not in behind})

    def take_new_kind(self) -> bool:
        """Whether a new kind of finding has appeared since the last call."""
        has_new_kind, self._has_new_kind = self._has_new_kind, False
        return has_new_kind

    def note_new_facts(self) -> None:
        self._behind = frozenset([*self._found, joined.CACHE_KEY])

    def run(self, snapshot: Callable[[], Process], is_last: bool, must_yield: Callable[[], bool]) -> None:
        """The last run waits for no detector's turn."""
        now = time.monotonic()
        due = {name for name in self._behind if is_last or now >= self._due.get(name, 0)}
        if not due:
            return
        process, has_new_kind = snapshot(), False
        process.cache = self._cache
        if joined.CACHE_KEY in due:
            began = time.thread_time()
            self._store(joined.CACHE_KEY, joined.to_cache(process))
            self._due[joined.CACHE_KEY] = time.monotonic() + self._wait_after(time.thread_time() - began)
        for find in detectors.OF_PROCESS:
            name = cached.name_of(find)
            if name in due and not must_yield():
                began, known = time.thread_time(), {found.kind for found in self._found[name]}
                self._found[name] = cached.run_contained(find, process)
                self._due[name] = time.monotonic() + self._wait_after(time.thread_time() - began)
                has_new_kind |= any(found.kind not in known for found in self._found[name])
                self._log(self._found[name], process)
                self._store(name, self._found[name])
                # One detector may ask what another has found.
                process.cache = self._cache
        self._has_new_kind |= has_new_kind

    def _wait_after(self, cpu_seconds: float) -> float:
        return min(cpu_seconds / _CPU_SHARE, max(time.monotonic() - self._began, _LONGEST_EARLY_WAIT_SECONDS))

    def _store(self, key: str, content: object) -> None:
        self._cache = Cache(
            self._cache.version, self._cache.entries | cached.as_cache({key: content}).entries
        )
        self._behind -= {key}

    def _log(self, candidates: list[Candidate], process: Process) -> None:
        rank = f"rank {process.rank}: " if process.world_size > 1 else ""
        for found in candidates:
            # One change can look sudden at first and gradual later, so it is known by its subject.
            is_news = found.kind in _LOGGED and found.subject not in (*self._logged, "collective")
            if self._logs and is_news:
                self._logged.add(found.subject)
                log.say(rank + found.title)
