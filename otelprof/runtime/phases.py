"""Phases that the user marks. They do nothing while otelprof is off."""

import threading

from otelprof import _native
from otelprof._native import Turn
from otelprof.runtime.marking import Marker, recording


class _OpenPhase:
    def __init__(self, name: str) -> None:
        self._name = name
        self._running = False
        self.switch(Turn.RESUMES)

    def switch(self, turn: Turn) -> None:
        running = turn == Turn.RESUMES
        if running:
            _native.begin_own_phase(id(self), self._name)
        elif self._running:
            _native.end_own_phase(id(self))
        self._running = running

    def end(self, error: BaseException | None) -> None:
        self.switch(Turn.AWAITS)


class phase(Marker):
    """Marks a phase of a step, as a context manager or as a decorator of a function, coroutine or generator.

        with otelprof.phase("data"):
            batch = get_batch()

    The name is that of one of otelprof's phases, or one of at most 8 of your own.
    """

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f'a phase needs a name, as in otelprof.phase("data"), and got {name!r}')
        self._name = name

    def _fresh(self) -> "phase":
        return phase(self._name)

    def _begin(self) -> _OpenPhase | None:
        return _OpenPhase(self._name) if recording() else None

    def _token(self) -> int:
        """Threads may share this object."""
        return id(self) ^ threading.get_ident()

    def __enter__(self) -> None:
        if recording():
            _native.begin_own_phase(self._token(), self._name)

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        if recording():
            _native.end_own_phase(self._token())
