"""Takes the channels that a job's processes hand over. See `native/channel/handover.h`."""

import contextlib
import io
import os
import socket
import struct
import threading
import time

from otelprof import _native
from otelprof.core.job import FINISH

_LISTENER = 3
_CREDENTIALS = struct.Struct("iII")
_CLIENT_SECONDS = 1
# Beyond this, a process waits until another has left.
_MAX_CLIENTS = 1024


class Client:
    """One process that records."""

    def __init__(self, id: int, channel: _native.Channel, streams: list[int]) -> None:
        self.id = id
        self.channel = channel
        # Its stdout and stderr. Their numbers stay valid for as long as a thread could write to them.
        self.streams = [io.FileIO(each, "w") for each in streams]
        # On the monotonic clock. These two are set by others.
        self.ended_at: float | None = None
        self.is_taken = False

    @property
    def has_ended(self) -> bool:
        return self.channel.closed or not self.channel.has_peer()


class Reception:
    """The exporter holds a process's streams only while that process does, or is being reported."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.clients: dict[int, Client] = {}
        # The connections that have sent `FINISH`.
        self.finishing: list[socket.socket] = []
        self.has_news = threading.Event()
        self._nowhere = os.open(os.devnull, os.O_WRONLY)
        self._listener = socket.socket(fileno=_LISTENER)
        self._listener.set_inheritable(False)
        # The process that started this one has connected already.
        self._accept()
        threading.Thread(target=self._run, name="otelprof-accept", daemon=True).start()

    def _run(self) -> None:
        while True:
            if len(self.clients) >= _MAX_CLIENTS or not self._accept():
                time.sleep(0.01)

    def _accept(self) -> bool:
        with contextlib.suppress(OSError, ValueError, RuntimeError), self._listener.accept()[0] as connection:
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
                connection.settimeout(_CLIENT_SECONDS)
                self._receive(connection)
                self.has_news.set()
            return True
        return False

    def _receive(self, connection: socket.socket) -> None:
        message, streams, _, _ = socket.recv_fds(connection, 32, 2)
        with self.lock, contextlib.ExitStack() as received:
            for each in streams:
                received.callback(os.close, each)
            if message == FINISH:
                self.finishing.append(connection.dup())
                return
            if client := self.clients.get(id := int(message)):
                self._redirect(client, streams)
            elif (channel := _native.Channel(id)).stage != _native.Stage.DONE:
                self.clients[id] = Client(id, channel, list(map(os.dup, streams)))
                self._follow_oldest()
                channel.stage = _native.Stage.ATTACHED
            connection.send(b"\0")

    def release(self, client: Client) -> None:
        with self.lock:
            if self.clients.pop(client.id, None):
                self._redirect(client, [self._nowhere] * 2)

    def _redirect(self, client: Client, streams: list[int]) -> None:
        for held, new in zip(client.streams, streams, strict=True):
            os.dup2(new, held.fileno(), inheritable=False)
        self._follow_oldest()

    def _follow_oldest(self) -> None:
        """What concerns no one process, such as a library's warning, goes where that one's output does."""
        oldest = next(iter(self.clients.values()), None)
        for own in (1, 2):
            os.dup2(oldest.streams[own - 1].fileno() if oldest else self._nowhere, own)
