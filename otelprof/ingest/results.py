"""What torch.profiler has recorded, as a profile."""

import tempfile
from pathlib import Path
from typing import Any

from otelprof import _native
from otelprof.ingest import files


def profile_of(profiler: Any) -> _native.Profile:
    """Takes a `torch.autograd.profiler.profile` that has stopped."""
    results = profiler.kineto_results
    if hasattr(results, "trace_activities"):
        return _native.Profile(results.trace_activities(), results.events())
    # Older releases give Kineto's metadata only in the file, which they can save only once.
    with tempfile.TemporaryDirectory() as folder:
        results.save(str(Path(folder, "trace.json")))
        return files.read(Path(folder, "trace.json"))
