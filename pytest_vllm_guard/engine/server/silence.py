"""Tells a server that has stalled from one that is only slow, by whether anything works."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable

import psutil

_STALL_SECONDS = 15.0
_QUIET_SECONDS = 3.0
_IDLE_SHARE = 0.02
_PROMPT_SECONDS = 1.0


def other_threads_seconds(_: object = None) -> float:
    """The calling thread only watches, or spins in an engine's loop."""
    return time.process_time() - time.thread_time()


def front_ends_seconds(pid: int) -> float:
    with contextlib.suppress(psutil.Error):
        server = psutil.Process(pid)
        others = [each for each in server.children() if "APIServer" in " ".join(each.cmdline())]
        return sum(sum(each.cpu_times()[:2]) for each in (server, *others))
    return 0.0


class Silence:
    def __init__(self, seconds_of_work: Callable[[], float]) -> None:
        """`seconds_of_work` asks the cores too, so it returns only between their steps."""
        self._seconds_of_work = seconds_of_work
        self.end()

    def end(self) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS
        self._worked: float | None = None

    def is_a_stall(self) -> bool:
        if (asked := time.monotonic()) < self._due:
            return False
        worked = self._seconds_of_work()
        # A core that was slow to answer was at work, as on compiling a kernel.
        was_prompt = time.monotonic() - asked < _PROMPT_SECONDS
        before, self._worked, self._due = self._worked, worked, time.monotonic() + _STALL_SECONDS
        return was_prompt and before is not None and worked - before < _IDLE_SHARE * _STALL_SECONDS
