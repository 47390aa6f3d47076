"""Pairs the calls of real ranks, and compares them before any gets another's data."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from pytest_vllm_guard.simulator.ranks.calls import Call, Stack


@dataclass(frozen=True)
class Arrival:
    pid: int
    call: Call
    stack: Stack
    time: float = field(default_factory=time.monotonic)


class Meeting(dict[int, Arrival]):
    """Has the arrival of each seat that has come."""

    @property
    def agrees(self) -> bool:
        calls = [each.call for each in self.values()]
        return len({(each.is_transfer or each.name, each.terms, each.seats) for each in calls}) == 1

    def can_answer(self, call: Call) -> bool:
        return all(seat in self for seat in call.needs) and self.agrees

    def answer(self, call: Call) -> list[bytes]:
        return [self[seat].call.data for seat in call.needs]


class Meetings:
    def __init__(self) -> None:
        self.compared = 0
        self.last_calls: dict[int, Call] = {}
        self._open: dict[tuple[Hashable, int], Meeting] = {}
        self._made = Counter[tuple[Hashable, int]]()

    def arrive(self, arrival: Arrival) -> Meeting:
        call = self.last_calls[arrival.pid] = arrival.call
        self._made[call.line, call.seat] += 1
        key = (call.line, self._made[call.line, call.seat])
        meeting = self._open.setdefault(key, Meeting())
        meeting[call.seat] = arrival
        if len(meeting) == call.seats and meeting.agrees:
            del self._open[key]
            self.compared += 1
        return meeting

    def waiting(self) -> list[Arrival]:
        """Returns the calls that hold their ranks up, the oldest first."""
        found = [
            each
            for meeting in self._open.values()
            for each in meeting.values()
            if not (each.call.may_stay_open and meeting.can_answer(each.call))
        ]
        return sorted(found, key=lambda each: each.time)
