"""Other always-on tools, which join in where they are installed: `pip install traceml-ai torchtel`.

Run as a script, this is the job under the tool that its first argument names.
"""

import importlib.util
import sys

from benchmarks import job

_TRACEML = ["-c", "from traceml_ai.launcher.cli import main; main()", "run", __file__, "--args"]


def installed():
    """The arguments with which Python runs each one's job."""
    commands = {"torchtel": ["-m", __name__], "traceml_ai": _TRACEML}
    return {name: [*command, name] for name, command in commands.items() if importlib.util.find_spec(name)}


def _under_torchtel(workload):
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from torchtel import PyTorchInstrumentor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    PyTorchInstrumentor().instrument(model=workload.model)
    return workload.step


def _under_traceml(workload):
    import traceml_ai

    traceml_ai.init(mode="auto")

    def step():
        with traceml_ai.trace_step(workload.model):
            workload.step()

    return step


if __name__ == "__main__":
    job.main({"torchtel": _under_torchtel, "traceml_ai": _under_traceml}[sys.argv.pop(1)])
