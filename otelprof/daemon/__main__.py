"""Where the exporter process begins.

A job waits until its channel has been attached, so the libraries are imported only once that is under way.
"""

import sys

from otelprof.daemon.reception import Reception

reception = Reception()

from otelprof.daemon import process  # noqa: E402

process.main(sys.argv[1], reception)
