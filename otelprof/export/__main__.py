"""Where the exporter process begins.

The channel is freed if the job dies before this has attached to it, so nothing else is imported until then.
"""

import sys

from otelprof import _native

name, _, channel_id = sys.argv[1:]
try:
    channel = _native.Channel(int(channel_id))
except RuntimeError:
    sys.exit(1)
channel.stage = _native.Stage.ATTACHED

from otelprof.export import process  # noqa: E402

process.main(name, channel)
