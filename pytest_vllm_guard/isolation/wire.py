"""Carries messages between processes as JSON lines on a Unix socket, with file descriptors."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
from collections.abc import Sequence
from os import _exit, fstat, getpid  # by name, since a test may have patched the modules
from select import POLLIN, poll
from typing import Any

Message = dict[str, Any]

WIRE_LOST_STATUS = 87

_MOST_DESCRIPTORS = 8
_encode = json.JSONEncoder(default=str, skipkeys=True).encode
_decode = json.JSONDecoder().decode


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._connection = connection
        self._identity = self._identify()
        self._sending = threading.Lock()
        self._unsent = b""
        self._buffer = bytearray()
        self._descriptors: list[int] = []
        self._poller = poll()
        self._poller.register(connection, POLLIN)
        self.closed = False

    @classmethod
    def inherited(cls, descriptor: int) -> Wire:
        connection = socket.socket(fileno=descriptor)
        connection.set_inheritable(False)
        return cls(connection)

    def _identify(self) -> tuple[int, int]:
        return getpid(), fstat(self._connection.fileno()).st_ino

    def adopt(self) -> None:
        """Lets a fork take the wire over from its parent."""
        self._identity = self._identify()

    def is_ours(self) -> bool:
        """Is false in a fork that a test made, and once a test has closed the descriptor."""
        try:
            return self._identify() == self._identity
        except OSError:
            return False

    def send(self, kind: str, descriptors: Sequence[int] = (), **fields: Any) -> None:
        """Sends a message. If the peer has gone, the next read notices it."""
        if not self.closed and not self.is_ours():
            _exit(WIRE_LOST_STATUS)
        self.send_later(kind, **fields)
        with self._sending, contextlib.suppress(OSError):
            line, self._unsent = self._unsent, b""
            sent = socket.send_fds(self._connection, [line], descriptors) if descriptors else 0
            self._connection.sendall(line[sent:], socket.MSG_NOSIGNAL)

    def send_later(self, kind: str, **fields: Any) -> None:
        """Queues a message, since waking the peer costs more than a short test's phase."""
        line = _encode({"kind": kind, **fields}).encode() + b"\n"
        with self._sending:
            self._unsent += line

    def stop_sending(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def receive(self, timeout: float | None = None) -> Message | None:
        """Returns the next message, or None after `timeout` seconds or once the peer has closed."""
        while (end := self._buffer.find(b"\n")) < 0:
            if self.closed or not self._poller.poll(None if timeout is None else timeout * 1000):
                return None
            self._read()
        message: Message = _decode(self._buffer[:end].decode())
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
