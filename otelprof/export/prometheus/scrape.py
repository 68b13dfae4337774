"""The HTTP endpoint that Prometheus scrapes."""

import contextlib
import socket
import threading
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from otelprof.core import log

_MAX_CONNECTIONS = 8
_CLIENT_SECONDS = 10


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


class ScrapeServer:
    """The client library's own server takes half a second to stop, and any number of connections."""

    def __init__(self, host: str, port: int, collector: Collector) -> None:
        """Takes a free port if `port` is busy. Raises `OSError` if it cannot listen on `host` at all."""
        self.registry = CollectorRegistry()
        self.registry.register(collector)
        try:
            self._socket = listen(host, port)
        except (OSError, OverflowError):
            self._socket = listen(host, 0)
        self.port: int = self._socket.getsockname()[1]
        shown = socket.gethostname() if host in ("0.0.0.0", "::") else host
        self.address = f"[{shown}]:{self.port}" if ":" in shown else f"{shown}:{self.port}"
        self._connections: dict[socket.socket, threading.Thread] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="otelprof-scrape", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        _interrupt(self._socket, self._thread)
        for connection, thread in list(self._connections.items()):
            _interrupt(connection, thread)
        self._socket.close()

    def abandon(self) -> None:
        """A forked child must not keep the port after its parent has gone."""
        for inherited in (self._socket, *self._connections):
            inherited.close()

    def _accept(self) -> None:
        with log.contained("the metrics endpoint"):
            while not self._closing.is_set():
                try:
                    connection, peer = self._socket.accept()
                except OSError:
                    # Out of descriptors, perhaps, or closing.
                    self._closing.wait(0.1)
                    continue
                if len(self._connections) >= _MAX_CONNECTIONS:
                    connection.close()
                    continue
                thread = threading.Thread(
                    target=self._answer, args=(connection, peer), name="otelprof-scrape", daemon=True
                )
                self._connections[connection] = thread
                thread.start()

    def _answer(self, connection: socket.socket, peer: Any) -> None:
        try:
            with log.contained("a scrape"), connection, contextlib.suppress(OSError):
                _Handler(connection, peer, self)  # type: ignore[arg-type]
        finally:
            del self._connections[connection]


class _Handler(BaseHTTPRequestHandler):
    timeout = _CLIENT_SECONDS
    server: Any

    def do_GET(self) -> None:
        encode, content_type = choose_encoder(self.headers.get("Accept", ""))
        body = encode(self.server.registry)
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def _interrupt(blocked_on: socket.socket, thread: threading.Thread) -> None:
    with contextlib.suppress(OSError):
        blocked_on.shutdown(socket.SHUT_RDWR)
    thread.join(0.1)
