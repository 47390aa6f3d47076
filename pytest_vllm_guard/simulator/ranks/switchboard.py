"""Is the switch's own process. It carries data between real ranks, and watches them wait."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import shutil
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any

from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.ranks import faults
from pytest_vllm_guard.simulator.ranks.calls import Call, Stack
from pytest_vllm_guard.simulator.ranks.meetings import Arrival, Meeting, Meetings
from pytest_vllm_guard.simulator.ranks.stillness import Stillness

_STILL_SECONDS = 6.0
"""vLLM's own loops sleep for up to 5 s before they look for a message that they missed."""
_POLL_SECONDS = 0.5
_SECONDS_FOR_A_STACK = 2.0
_PAUSES = (0.0, 0.002, 0.03)
_POLLS_FOR_A_LOCK = "/filelock/"


class _Switchboard:
    def __init__(self, seed: int) -> None:
        self._seed, self._meetings = seed, Meetings()
        self._changed = threading.Condition()
        self._names: dict[int, str] = {}
        self._stacks: dict[int, Connection[Any, Any]] = {}
        self._parted: Meeting | None = None
        self._last_arrival = self._last_order = time.monotonic()
        self._awaited = ""

    def accept(self, listener: Listener) -> None:
        while True:
            _in_a_thread(self._serve, listener.accept())

    def _serve(self, connection: Connection[Any, Any]) -> None:
        with contextlib.suppress(EOFError, OSError):
            purpose, pid, name = connection.recv()
            if purpose == "stacks":
                self._names[pid], self._stacks[pid] = name, connection
            elif purpose == "calls":
                self._carry(connection, pid, name)
            else:
                self._obey(connection)

    def _obey(self, connection: Connection[Any, Any]) -> None:
        while True:
            self._awaited = connection.recv()
            self._last_order = time.monotonic()
            connection.send(self._meetings.compared)

    def _carry(self, connection: Connection[Any, Any], pid: int, name: str) -> None:
        draws = random.Random(f"{self._seed} {name}")
        slowness = draws.random()
        chances = (1.0, 0.1 * slowness, 0.005 * slowness)
        while True:
            calls, stack = connection.recv()
            pieces = self._meet([Arrival(pid, call, stack) for call in calls])
            if pause := draws.choices(_PAUSES, chances)[0]:
                time.sleep(pause)
            connection.send(pieces)

    def _meet(self, arrivals: list[Arrival]) -> list[list[bytes]]:
        with self._changed:
            pairs = [(self._meetings.arrive(each), each.call) for each in arrivals]
            self._last_arrival = time.monotonic()
            self._parted = self._parted or next((m for m, _ in pairs if not m.agrees), None)
            self._changed.notify_all()
            self._changed.wait_for(lambda: all(m.can_answer(call) for m, call in pairs))
            return [meeting.answer(call) for meeting, call in pairs]

    def watch(self) -> None:
        """A stall may end, as when a stopped rank is resumed. Ranks that have parted stay so."""
        stillness = Stillness(os.getppid(), apart=os.getpid())
        while not self._parted:
            time.sleep(_POLL_SECONDS)
            with self._changed:
                waiting = self._meetings.waiting()
            is_moving = time.monotonic() - self._last_arrival < _POLL_SECONDS
            if not is_moving:
                waiting = [each for each in waiting if not faults.has_ended(each.pid)]
            is_late = self._awaited and time.monotonic() - self._last_order > _POLL_SECONDS
            if is_moving or not (waiting or is_late):
                stillness.forget()
            elif stillness.seconds() > _STILL_SECONDS:
                places = self._places(waiting, "waits in")
                if any(_POLLS_FOR_A_LOCK in frame[0] for each in places for frame in each.stack):
                    stillness.forget()
                    continue
                heading = "a rank waits for one that never comes" if waiting else self._awaited
                code = "stalled" if waiting else "unanswered"
                faults.report(code, heading, places, [each.call for each in waiting])
                self._await_an_arrival()
        time.sleep(_POLL_SECONDS)  # further ranks are about to come
        with self._changed:
            arrivals = list(self._parted.values())
        calls = [each.call for each in arrivals]
        faults.report("parted", "their calls differ", self._places(arrivals, "calls"), calls)

    def _await_an_arrival(self) -> None:
        with self._changed:
            self._changed.wait()

    def _places(self, arrivals: list[Arrival], verb: str) -> list[faults.Place]:
        oldest = {each.pid: each for each in reversed(arrivals)}
        return [
            faults.Place(name, f"{verb} {oldest[pid].call}", oldest[pid].stack)
            if pid in oldest
            else faults.away(name, pid, self._stack_of(pid), self._last_call_of(pid))
            for pid, name in list(self._names.items())
        ]

    def _last_call_of(self, pid: int) -> Call | None:
        return self._meetings.last_calls.get(pid)

    def _stack_of(self, pid: int) -> Stack | None:
        connection = self._stacks[pid]
        with contextlib.suppress(EOFError, OSError):
            while connection.poll():  # it came too late for an earlier report
                connection.recv()
            connection.send(None)
            if connection.poll(_SECONDS_FOR_A_STACK):
                stack: Stack = connection.recv()
                return stack
        return None


def _in_a_thread(work: Callable[..., None], *arguments: Any) -> None:
    @functools.wraps(work)
    def guarded() -> None:
        try:
            work(*arguments)
        except Exception as error:
            runtime.gap(f"the switch between the ranks failed ({error!r})", "harness")
            raise

    threading.Thread(target=guarded, daemon=True).start()


def main() -> None:
    """It says when it listens, and ends with the process that started it."""
    parent, address, seed = os.getppid(), sys.argv[1], int(sys.argv[2])
    board = _Switchboard(seed)
    _in_a_thread(board.accept, Listener(address, backlog=64))
    _in_a_thread(board.watch)
    print(flush=True)
    while os.getppid() == parent and Path(address).exists():
        time.sleep(0.1)
    shutil.rmtree(Path(address).parent, ignore_errors=True)
    os._exit(0)
