"""`tensor_cores`: matrix products and convolutions run on the device's general cores."""

import re
from collections.abc import Iterator

from otelprof.analysis.claims.candidate import PRECISION, Candidate, Claim, Selection
from otelprof.analysis.detectors import kernels
from otelprof.tables.devices import Longest
from otelprof.tables.process import Process
from otelprof.tables.rows import COMPUTING

# Only kernels whose names say so count. Maxwell's kernels run on devices that have no tensor cores.
_WITHOUT = re.compile(r"(?!maxwell).*(sgemm|scudnn|hgemm|_simt_|_ffma)")
_LEAST_SHARE = 0.15


def find(process: Process) -> Iterator[Candidate]:
    times = {name: time for name, time in kernels.times_of(process).items() if not kernels.communicates(name)}
    slow = {name: time for name, time in times.items() if _WITHOUT.match(name)}
    if not slow or (share := sum(slow.values()) / sum(times.values())) < _LEAST_SHARE:
        return
    top = next(iter(slow))
    runs = (kernel for device in process.devices.values() if device.waits for kernel in device.waits.kernels)
    # A process's devices run side by side.
    time = min(sum(slow.values()) / max(len(process.devices), 1), process.time_ns)
    yield Candidate(
        kind="tensor_cores",
        share_is_bound=True,
        title=f"Matrix products and convolutions that miss the tensor cores take {share:.0%} of the "
        f"GPU's compute time, most of it in {top}.",
        advice="Use torch.autocast with bfloat16 or float16, and sizes that are multiples of 8. "
        'From Ampere on, torch.set_float32_matmul_precision("high") does it for float32.',
        blamed=top,
        claims=[
            Claim(
                Selection(phases=(*COMPUTING, "other"), part=(*PRECISION, "tensor_cores")), time, process.rank
            )
        ],
    ).shown_by(next((kernel.longest for kernel in runs if kernel.name == top), Longest()))
