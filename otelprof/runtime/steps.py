"""Steps that the user marks. Everything here does nothing while otelprof is off."""

import numbers
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from otelprof import _native
from otelprof.core import context, log, signals
from otelprof.runtime import failures
from otelprof.runtime.marking import Marker, recording

if TYPE_CHECKING:
    from otelprof.runtime.session import Session


# Sums of such amounts stay finite.
_MAX_AMOUNT = 1e200


class _OpenStep:
    """One run of a marked step."""

    def __init__(self, owner: "Session", name: str, attributes: Any) -> None:
        with log.timed():
            self.native = _native.MarkedStep(name, owner.parent_span(), nested=bool(context.marked_step()))
            context.note_inside(self.native, True)
            if attributes is not None:
                _add_attributes(owner, self.native.id, name, attributes)

    def switch(self, turn: _native.Turn) -> None:
        context.note_inside(self.native, turn == _native.Turn.RESUMES)
        _native.take_turn(self.native.id, turn)

    def end(self, error: BaseException | None) -> None:
        try:
            if error is not None and self.native.id:
                failures.record(self.native.id, error)
        finally:
            self.native.end()


def _add_attributes(owner: "Session", step_id: int, name: str, attributes: Any) -> None:
    pairs = None
    with signals.suppress(Exception):
        pairs = list(dict(attributes).items())
    if pairs is None:
        _ignore(owner, "attributes", f"the attributes of step {name!r} are dropped: use a dict")
    for key, value in pairs or ():
        if not _native.add_attribute(step_id, key, value, owner.settings.limits.value_characters):
            allowed = "text, a number, a bool or a short list of those"
            _ignore(
                owner, "attributes", f"attribute {_shown(key)} of step {name!r} is dropped: use {allowed}"
            )


class step(Marker):
    """Marks a step, as a context manager or as a decorator of a function, coroutine or generator.

        with otelprof.step("generate", attributes={"model": "gpt2"}):
            model.generate(prompt)

    The step is a child of the current OpenTelemetry span. It takes the place of the steps that otelprof
    would have found inside it. Keep names few: each is a metric label.
    """

    def __init__(self, name: str = "train", attributes: Mapping[str, object] | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f'a step needs a name, as in otelprof.step("generate"), and got {name!r}')
        self._name = name
        self._attributes = attributes
        self._entered: list[_OpenStep | None] = []

    def __getstate__(self) -> dict[str, object]:
        """A copy is not inside the runs that this object has open."""
        return {**vars(self), "_entered": []}

    def _fresh(self) -> "step":
        return step(self._name, self._attributes)

    def _begin(self) -> _OpenStep | None:
        owner = recording()
        return _OpenStep(owner, self._name, self._attributes) if owner else None

    def __enter__(self) -> None:
        self._entered.append(self._begin())

    def __exit__(self, kind: object, error: BaseException | None, stack: object) -> None:
        # Threads and tasks may share this object, and each ends its own run.
        inside = context.marked_steps() if self._entered[-1] is not None else []
        runs = (run for each in reversed(inside) for run in list(self._entered) if run and run.native is each)
        own = next(runs, self._entered[-1])
        self._entered.remove(own)
        if own is not None:
            own.end(error)


def set_step(number: int) -> None:
    """Give the open step this number, so that it matches the job's logs. Later steps count on from it."""
    if owner := recording():
        whole = -1
        with signals.suppress(Exception):
            whole = int(number) if isinstance(number, numbers.Integral) else -1
        if 0 <= whole < 2**62:
            _native.number_step(context.marked_step(), whole, False)
        else:
            _ignore(
                owner, "step_numbers", f"set_step({_shown(number)}) is ignored: use a whole number from 0"
            )


def count(unit: str, amount: float = 1) -> None:
    """Add to the work done, for throughput: `otelprof.count("tokens", batch.numel())`."""
    if owner := recording():
        value = _as_float(amount)
        if isinstance(unit, str) and 0 <= value < _MAX_AMOUNT:
            _native.count_work(unit, value, False)
        else:
            given = f"{_shown(unit)}, {_shown(amount)}"
            _ignore(owner, "counts", f"count({given}) is ignored: use a name and a number from 0")


def _as_float(amount: Any) -> float:
    """Negative if it cannot be used."""
    if type(amount) is float or (type(amount) is int and abs(amount) < _MAX_AMOUNT):
        return float(amount)
    torch = sys.modules["torch"]
    with signals.suppress(Exception):
        # Reading a tensor would make the job wait for its GPU, or put a constant into a graph being traced.
        if (
            type(amount) is torch.Tensor
            and amount.is_cpu
            and not (torch.jit.is_tracing() or torch.compiler.is_compiling())
        ):
            amount = amount.item()
        if isinstance(amount, numbers.Real):
            return float(amount)
    return -1


def _shown(value: object) -> str:
    """Any other value's `repr` could raise, or print a tensor's data."""
    if type(value) in (str, float, bool) or (type(value) is int and abs(value) < 2**64):
        return repr(value)[:100]
    return f"<{type(value).__name__}>"


def _ignore(owner: "Session", what: str, message: str) -> None:
    """Raising would make a job fail only when it is profiled."""
    owner.pipeline.count_invalid(what)
    log.say_once(what, message)
