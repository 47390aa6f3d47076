"""Reads the Linux kernel's lines, from dmesg or the journal."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import dataclass, field

from pytest_vllm_guard.triage.families import family_by
from pytest_vllm_guard.triage.faults import Fault, Weight
from pytest_vllm_guard.triage.lines import Line

_VICTIMS = [
    re.compile(r"process (?P<pid>\d{1,9}) \((?P<name>[^)]{0,99})\)"),
    re.compile(r"(?<![^\s\[])(?P<name>[^\s\[]+)\[(?P<pid>\d{1,9})\]:? (?:trap|segfault|general)"),
    re.compile(r"pid=(?P<pid>\d{1,9}), name=(?P<name>[^,]+)"),
]
_SERVER_NAMES = re.compile(r"(?i)vllm|pt_|ray::|cuda-|cicc|nvcc|ptxas|cc1plus|ninja")
_TIME = re.compile(r"\[ *(\d+\.\d+)\]|(\d\d):(\d\d):(\d\d)")
_BURST_SECONDS = 60
_MOST_BURSTS = 10_000
_MOST_PIDS = 64


@dataclass
class Burst:
    """Groups lines of one failure family that are close in time, as ranks often die together."""

    number: int
    first: Fault
    last_seen: float
    pids: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    @property
    def is_of_a_server(self) -> bool:
        return not self.names or any(map(_SERVER_NAMES.match, self.names))

    @property
    def may_be_of_a_server(self) -> bool:
        return self.is_of_a_server or any(name.startswith("python") for name in self.names)


class KernelLog:
    def __init__(self) -> None:
        self.bursts: deque[Burst] = deque(maxlen=_MOST_BURSTS)

    def take(self, line: Line) -> bool:
        """Records a line of the Linux kernel, or returns False if it is not one."""
        cause = family_by("kernel", line.message)
        family = cause or family_by("kernel_hints", line.message)
        if family is None:
            return False
        victim = next(filter(None, (each.search(line.message) for each in _VICTIMS)), None)
        fault = Fault(family.name, Weight.CAUSE if cause else Weight.HINT, line)
        if victim:
            fault.process, fault.pid = victim["name"], int(victim["pid"])
        last = self.bursts[-1] if self.bursts else None
        own = Burst(
            last.number + 1 if last else 0,
            fault,
            _seconds(line.text),
            [fault.pid] if fault.pid else [],
            [fault.process] if fault.process else [],
        )
        if (
            last
            and (last.first.family, last.first.line.file) == (family.name, line.file)
            and last.may_be_of_a_server == own.may_be_of_a_server
            and abs(own.last_seen - last.last_seen) <= _BURST_SECONDS
        ):
            last.last_seen = own.last_seen
            last.pids[:], last.names[:] = (
                (last.pids + own.pids)[:_MOST_PIDS],
                (last.names + own.names)[:_MOST_PIDS],
            )
        else:
            self.bursts.append(own)
        return True


def _seconds(text: str) -> float:
    found = _TIME.search(text)
    if found is None:
        return 0
    return float(found[1] or int(found[2]) * 3600 + int(found[3]) * 60 + int(found[4]))
