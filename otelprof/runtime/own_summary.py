"""`otelprof.summary()`. It imports libraries that a job otherwise does without."""

import time
from typing import Any

from otelprof import _native
from otelprof.core import log
from otelprof.runtime.lifecycle import THIS_PROCESS

# A step is held back for 150 ms, in case another optimizer extends it.
_CATCH_UP_SECONDS = 0.3


class Figures(dict[str, Any]):
    """What `otelprof summary --json` prints. A prompt or a notebook echoes only its verdict."""

    def __repr__(self) -> str:
        return f"<otelprof summary: {self['verdict']!r}>"


def summary(*, all: bool = False) -> Figures | None:
    """Print this process's summary, and return its figures. After a stop, it is of what was recorded last.

    With `all`, every table is printed, and not only one screen.
    """
    from otelprof.export.report import ExportCounts

    if session := THIS_PROCESS.session:
        # The time that this takes must not make a slow step.
        _native.perturb_step()
        time.sleep(_CATCH_UP_SECONDS)
        saved = session.pipeline.channel().export_counts
        session.ask_for_tables(lambda request: ExportCounts(saved()).answer[0] == request)
    recorded = session.recorded() if session else THIS_PROCESS.last_recorded
    if recorded is None:
        print("otelprof has recorded nothing in this process. Set OTELPROF=1, or call otelprof.start()")
        return None

    from otelprof.analysis.summary import of_run, schema
    from otelprof.daemon import packing
    from otelprof.tables import encoding
    from otelprof.tables.process import Process
    from otelprof.tables.run import Run
    from otelprof.tables.step_tables import Tables
    from otelprof.views import screen

    packed = packing.unpack(ExportCounts(recorded.export_counts).answer[1])
    stored = recorded.report().as_stored(
        recorded.identity.service,
        finished=session is None,
        overall=packed.overall,
        free_host_bytes=packed.free_host_bytes,
        ranks_on_host=recorded.identity.ranks_on_host(),
    )
    process = encoding.decoder(Process).decode(stored)
    process.tables = Tables(packed.ranges, packed.recent, packed.recorded)
    if process.steps and not packed.overall:
        log.say("the exporter has not answered, so this summary has only the counts and times of whole steps")
    elif packed.left_out:
        log.say(f"the tables are large, so this summary leaves out {packed.left_out}. Run `otelprof summary`")
    found = of_run.analyse(Run([process], is_whole=False))
    screen.show(found, in_full=all)
    return Figures(schema.as_json(found))
