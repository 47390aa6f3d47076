"""Carries news from the processes of a server to the one that started it, and orders back."""

from __future__ import annotations

import os
import pickle
import queue
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

_VARIABLE = "GUARD_SERVER_LINE"


class _Reply(NamedTuple):
    number: int
    value: Any
    is_error: bool


class Switchboard:
    """Make it before the server's process, and `listen` after, since a fork takes no thread."""

    def __init__(self) -> None:
        os.environ[_VARIABLE] = address = str(Path(tempfile.mkdtemp(), "line"))
        self._listener = Listener(address, backlog=64)
        self.news: queue.SimpleQueue[tuple[Caller, Any]] = queue.SimpleQueue()
        """A reply is news too, with the value None, so that whoever waits for it wakes."""

    def listen(self) -> None:
        def accept() -> None:
            while True:
                Caller(self._listener.accept(), self.news)

        threading.Thread(target=accept, daemon=True).start()


class Caller:
    """Stands for one process at the other end."""

    def __init__(self, connection: Connection, news: queue.SimpleQueue[Any]) -> None:
        self._connection, self._news, self._lock = connection, news, threading.Lock()
        self._replies: list[Future[Any]] = []
        threading.Thread(target=self._read, daemon=True).start()

    def order(self, work: Callable[[Any], Any]) -> Future[Any]:
        with self._lock:
            self._replies.append(reply := Future[Any]())
            self._connection.send_bytes(cloudpickle.dumps((len(self._replies) - 1, work)))
        return reply

    def _read(self) -> None:
        while True:
            try:
                message = self._connection.recv()
            except (EOFError, OSError):
                return
            if isinstance(message, _Reply):
                reply = self._replies[message.number]
                (reply.set_exception if message.is_error else reply.set_result)(message.value)
                message = None
            self._news.put((self, message))


class Line:
    """This is the end in one of the server's processes. One thread may tell and obey."""

    def __init__(self) -> None:
        self._connection = Client(os.environ[_VARIABLE])

    def tell(self, news: object) -> None:
        self._connection.send(news)

    def hand_orders_to(self, take: Callable[[bytes], object]) -> None:
        def read() -> None:
            while True:
                try:
                    take(self._connection.recv_bytes())
                except (EOFError, OSError):
                    return

        threading.Thread(target=read, daemon=True).start()

    def obey(self, order: bytes, subject: Any, explain: Callable[[Exception], Exception]) -> None:
        number, work = pickle.loads(order)
        try:
            self.tell(_Reply(number, work(subject), False))
        except Exception as error:
            self.tell(_Reply(number, explain(error), True))
