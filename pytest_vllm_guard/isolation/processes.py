"""Finds and ends process trees."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Collection

import psutil

GRACE_SECONDS = 2.0

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 10.0  # a process that is stuck in a driver outlasts even SIGKILL

libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Keeps daemons among our descendants, where they can be found."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def on_parents_death(number: int) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def ask_a_fork(question: Callable[[], str | None]) -> str | None:
    """Calls `question` in a throwaway fork of this process, and returns its answer."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(writer, (question() or "").encode())
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return answer or None


def descendants(pid: int, spared: Collection[int] = ()) -> list[psutil.Process]:
    """Returns live descendants in order of pid, without the `spared` and those below them."""
    found, left_out = [], set(spared)
    for process in _below(pid):  # each comes after its parent
        with contextlib.suppress(psutil.Error):
            if process.pid in left_out or (left_out and process.ppid() in left_out):
                left_out.add(process.pid)
            elif _is_alive(process):
                found.append(process)
    return sorted(found, key=lambda process: process.pid)


def _below(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def _is_alive(process: psutil.Process) -> bool:
    # A process whose main thread has exited looks like a zombie while other threads run.
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


def is_child(pid: int) -> bool:
    """Says whether `pid` is a live child of this process."""
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == 0
    except ChildProcessError:
        return False


def command_of(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline()) or process.name()
    except psutil.Error:
        return ""


def send_signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def await_descendants(seconds: float, spared: Collection[int] = ()) -> list[psutil.Process]:
    """Reaps those that end in time, and returns the rest. The caller must adopt orphans."""
    deadline = time.monotonic() + seconds
    while _reap():
        left = descendants(os.getpid(), spared)
        if not left or time.monotonic() >= deadline:
            _reap()
            return left
        time.sleep(0.01)
    return []


def end_descendants(spared: Collection[int] = ()) -> None:
    """Sends SIGTERM to every descendant, waits, and then sends SIGKILL."""
    if left := await_descendants(0, spared):
        send_signal(left, signal.SIGTERM)
        send_signal(left, signal.SIGCONT)
        left = await_descendants(GRACE_SECONDS, spared)
    deadline = time.monotonic() + _KILL_SECONDS
    while left and time.monotonic() < deadline:  # they may fork as we go
        send_signal(left, signal.SIGKILL)
        left = await_descendants(0.05, spared)


def _reap() -> bool:
    """Reaps the children that have ended, and returns whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
