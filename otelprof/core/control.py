"""How `otelprof capture` reaches a running process: a datagram on an abstract Unix socket."""

import os
import socket
import struct
from collections.abc import Iterator

_CREDENTIALS = struct.Struct("iII")
_MAX_REQUESTS = 16


def _address(pid: int) -> str:
    return f"\0otelprof/{pid}"


def request_capture(pid: int, steps: int) -> bool:
    """False if that process is not recording."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(2)
        try:
            sender.sendto(b"%d" % steps, _address(pid))
        except (ConnectionRefusedError, TimeoutError):
            return False
    return True


class Listener:
    """The exporter listens under the id of its job."""

    def __init__(self, pid: int) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.bind(_address(pid))

    def captures(self) -> Iterator[int]:
        """The step counts asked for by this user, or root. The kernel says who is asking."""
        for _ in range(_MAX_REQUESTS):
            try:
                data, ancillary, _, _ = self._socket.recvmsg(9, socket.CMSG_SPACE(_CREDENTIALS.size))
            except BlockingIOError:
                return
            _, user, _ = _CREDENTIALS.unpack(ancillary[0][2])
            if user in (0, os.getuid()) and data.isdigit():
                yield int(data)

    def close(self) -> None:
        self._socket.close()
