"""OTLP receivers on loopback that can be told to misbehave."""

import gzip
import ssl
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from support.spans import findings_of, steps_of


@dataclass
class Reply:
    status: int = 200
    retry_after: int | None = None
    rejected: int = 0
    hang: bool = False
    delay: float = 0


class Receiver:
    def __init__(self, port=0, tls=None):
        """`tls` is the paths of a certificate and its key."""
        self.port = port
        self.tls = tls
        # Replies to give first, and then `usual`.
        self.replies = deque()
        self.usual = Reply()
        self.attempts = 0
        self.headers = {}
        self.traces = []
        self.metrics = []
        self.logs = []
        self.takes_logs = True
        self.log_attempts = 0
        self._closing = threading.Event()

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def variables(self):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol}

    @property
    def steps(self):
        return steps_of(list(self.traces))

    @property
    def span_count(self):
        return sum(len(list(step.walk())) for step in self.steps) + len(self.findings)

    @property
    def findings(self):
        return findings_of(list(self.traces))

    def _take(self, path, body, headers):
        if "logs" in path:
            self.log_attempts += 1
            for each in ExportLogsServiceRequest.FromString(body).resource_logs[: self.takes_logs]:
                self.logs += each.scope_logs[0].log_records
            return Reply(200 if self.takes_logs else 404), b""
        self.attempts += 1
        self.headers = {name.lower(): value for name, value in headers}
        reply = self.replies.popleft() if self.replies else self.usual
        self._closing.wait(reply.delay)
        if reply.hang:
            self._closing.wait()
        elif reply.status == 200 and "metrics" in path:
            self.metrics.append(ExportMetricsServiceRequest.FromString(body))
        elif reply.status == 200:
            self.traces.append(ExportTraceServiceRequest.FromString(body))
        return reply, ExportTraceServiceResponse(
            partial_success={"rejected_spans": reply.rejected}
        ).SerializeToString()


class HttpReceiver(Receiver):
    protocol = "http/protobuf"

    def __enter__(self):
        take = self._take

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.headers["Content-Encoding"] == "gzip":
                    body = gzip.decompress(body)
                reply, response = take(self.path, body, self.headers.items())
                if reply.hang:
                    return
                self.send_response(reply.status)
                self.send_header("Location", "/elsewhere")
                if reply.retry_after is not None:
                    self.send_header("Retry-After", str(reply.retry_after))
                self.end_headers()
                self.wfile.write(response)

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        if self.tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*self.tls)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()


class GrpcReceiver(Receiver):
    protocol = "grpc"

    def __enter__(self):
        import grpc

        receiver = self

        class Handler(grpc.GenericRpcHandler):
            def service(self, call):
                return grpc.unary_unary_rpc_method_handler(
                    lambda *given: receiver._export(call.method, *given)
                )

        self._server = grpc.server(ThreadPoolExecutor(4), [Handler()])
        address = f"127.0.0.1:{self.port}"
        if self.tls:
            credentials = grpc.ssl_server_credentials([(self.tls[1].read_bytes(), self.tls[0].read_bytes())])
            self.port = self._server.add_secure_port(address, credentials)
        else:
            self.port = self._server.add_insecure_port(address)
        self._server.start()
        return self

    def _export(self, method, body, context):
        import grpc
        from google.rpc import error_details_pb2, status_pb2

        reply, response = self._take(method, body, context.invocation_metadata())
        if reply.retry_after is not None:
            status = status_pb2.Status()
            status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay={"seconds": reply.retry_after}))
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        if reply.status != 200:
            codes = {
                404: "UNIMPLEMENTED",
                413: "RESOURCE_EXHAUSTED",
                429: "RESOURCE_EXHAUSTED",
                503: "UNAVAILABLE",
            }
            context.abort(grpc.StatusCode[codes.get(reply.status, "INVALID_ARGUMENT")], "as told")
        return response

    def __exit__(self, *error):
        self._closing.set()
        self._server.stop(0).wait()
