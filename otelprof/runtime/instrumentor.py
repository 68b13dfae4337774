"""The entry point that `opentelemetry-instrument` loads."""

from collections.abc import Collection
from typing import Any

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor

import otelprof
from otelprof.runtime import autostart


class Instrumentor(BaseInstrumentor):
    def instrumentation_dependencies(self) -> Collection[str]:
        return ()

    def _instrument(self, **kwargs: Any) -> None:
        if autostart.switch() is not False:
            autostart.when_torch_is_imported()

    def _uninstrument(self, **kwargs: Any) -> None:
        otelprof.stop()
