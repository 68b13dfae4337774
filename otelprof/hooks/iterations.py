"""What the hooks of inference engines share: each iteration of an engine is a step."""

from typing import NamedTuple

from otelprof import _native
from otelprof.core import context
from otelprof.hooks.model_steps import LibraryStep
from otelprof.hooks.patch import Target


class Batch(NamedTuple):
    prefill_requests: int = 0
    prefill_tokens: int = 0
    decode_requests: int = 0
    decode_tokens: int = 0


def note_engine_thread(*_: object, **__: object) -> None:
    """An engine runs its model to warm up and to capture graphs. Those calls serve no request."""
    context.this_thread.only_helps = True


class Iterations:
    """Of one engine. At most one is open."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._open: tuple[LibraryStep, str] | None = None

    def begin(self, engine: object, batch: Batch) -> None:
        self.end()
        if not (batch.prefill_tokens or batch.decode_tokens):
            return
        step = LibraryStep(self._target, "iteration", engine)
        if not step.id:
            step.end()
            return
        # One forward pass serves both kinds of request, so the time of a mixed batch cannot be divided.
        phase = "prefill" if batch.prefill_tokens else "decode"
        self._open = step, phase
        _native.begin_phase(phase)
        decoded = batch.decode_tokens
        _native.note_tokens(step.id, batch.prefill_tokens, decoded, decoded, int(decoded > 0))
        for unit, amount in zip(Batch._fields, batch, strict=True):
            _native.count_work(unit, amount, True)

    def end(self, error: BaseException | None = None) -> None:
        if self._open is not None:
            (step, phase), self._open = self._open, None
            _native.end_phase(phase)
            step.end(error)
