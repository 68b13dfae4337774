"""`otelprof.summary()`. It imports libraries that a job otherwise does without."""

import time
from typing import Any

from otelprof import _native
from otelprof.runtime.lifecycle import THIS_PROCESS

# A step is held back for 150 ms, in case another optimizer extends it.
_CATCH_UP_SECONDS = 0.3


class Figures(dict[str, Any]):
    """What `otelprof summary --json` prints. A prompt or a notebook echoes only its verdict."""

    def __repr__(self) -> str:
        return f"<otelprof summary: {self['verdict']!r}>"


def summary() -> Figures | None:
    """Print this process's summary, and return its figures. After a stop, it is of what was recorded last."""
    if session := THIS_PROCESS.session:
        # The time that this takes must not make a slow step.
        _native.perturb_step()
        time.sleep(_CATCH_UP_SECONDS)
    recorded = session.recorded() if session else THIS_PROCESS.last_recorded
    if recorded is None:
        print("otelprof has recorded nothing in this process. Set OTELPROF=1, or call otelprof.start()")
        return None

    import msgspec

    from otelprof.findings import analysis
    from otelprof.model.run import Run
    from otelprof.views import screen

    process = recorded.report().as_process(recorded.identity.service, finished=session is None)
    found = analysis.analyse(Run([process], is_whole=False))
    screen.show(found)
    return Figures(msgspec.to_builtins(found))
