"""Connects a real rank to the switch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import multiprocessing
import os
import sys
import threading
from multiprocessing.connection import Client, Connection
from typing import Any

from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.ranks.calls import ADDRESS_VARIABLE, Call, stack_of

_threads = threading.local()


def meet(*calls: Call) -> list[list[bytes]]:
    """Returns the data that each call needs. After a fault it never returns, as on a real GPU."""
    if getattr(_threads, "pid", None) != os.getpid():
        join()
        _threads.connection, _threads.pid = _connect("calls"), os.getpid()
    _threads.connection.send((calls, stack_of(inspect.currentframe())))
    pieces: list[list[bytes]] = _threads.connection.recv()
    return pieces


def join() -> None:
    """From now on, a report of the switch has this process's stack."""
    _join(os.getpid())


@functools.cache
def _join(_pid: int) -> None:
    threading.Thread(target=_show_stacks, args=(_connect("stacks"),), daemon=True).start()


def _connect(purpose: str) -> Connection[Any, Any]:
    if not (address := os.environ.get(ADDRESS_VARIABLE)):
        raise runtime.gap("several ranks meet, and no switch is running")
    connection = Client(address)
    connection.send((purpose, os.getpid(), _own_name()))
    return connection


def _own_name() -> str:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        return f"rank {distributed.get_rank()}"
    return multiprocessing.current_process().name


def _show_stacks(connection: Connection[Any, Any]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            connection.recv()
            connection.send(stack_of(sys._current_frames().get(threading.main_thread().ident or 0)))
