"""Messages between the processes: JSON lines on a Unix socket, with file descriptors alongside."""

from __future__ import annotations

import json
import select
import socket
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]

_MOST_DESCRIPTORS = 8


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()
        self._descriptors: list[int] = []
        self.closed = False

    @classmethod
    def inherited(cls, descriptor: int) -> Wire:
        connection = socket.socket(fileno=descriptor)
        connection.set_inheritable(False)
        connection.setblocking(True)
        return cls(connection)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, kind: str, descriptors: Sequence[int] = (), **fields: Any) -> None:
        """A peer that has gone is noticed by the next read, not here."""
        line = json.dumps({"kind": kind, **fields}, default=str).encode() + b"\n"
        try:
            sent = socket.send_fds(self._connection, [line], descriptors) if descriptors else 0
            self._connection.sendall(line[sent:], socket.MSG_NOSIGNAL)
        except (BrokenPipeError, ConnectionResetError):
            pass

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next message; None after `timeout` seconds of silence, or once `closed` is set."""
        while (end := self._buffer.find(b"\n")) < 0:
            if self.closed or not wait_for([self.fileno()], timeout):
                return None
            self._read()
        message: Message = json.loads(self._buffer[:end])
        del self._buffer[: end + 1]
        return message

    def take_descriptors(self) -> list[int]:
        descriptors, self._descriptors = self._descriptors, []
        return descriptors

    def close(self) -> None:
        self.closed = True
        self._connection.close()

    def _read(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._connection, 1 << 16, _MOST_DESCRIPTORS)
        except ConnectionResetError:
            data, descriptors = b"", []
        self._buffer += data
        self._descriptors += descriptors
        self.closed = not data


def wait_for(descriptors: Sequence[int], timeout: float | None) -> bool:
    """Whether any of them became readable in time."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(None if timeout is None else timeout * 1000))
