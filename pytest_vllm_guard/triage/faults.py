"""Describes a sign of a fault in a log, and how much weight it has."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

from pytest_vllm_guard.triage.lines import Line, rank_in
from pytest_vllm_guard.triage.tracebacks import Raised

_DEAD = re.compile(r"(?:proc|process|Process|Worker) (\S+)(?: \(PID: | pid )?(\d{1,9})?\)? died")


class Weight(enum.IntEnum):
    """The lowest weight decides a diagnosis. Between equal weights, the earlier fault does."""

    CAUSE = enum.auto()
    HINT = enum.auto()
    UNEXPLAINED = enum.auto()
    """This is an unknown exception, a silent death or a timeout. Any can cause the others."""
    ABORT = enum.auto()
    """A watchdog ends a process with an abort, which may be logged before its reason."""
    SUSPECT = enum.auto()
    """This is a request's exception just before the server's end."""
    STALL = enum.auto()
    SEQUEL = enum.auto()
    """This would be a cause by itself, but it often follows from the fault before it."""
    WRAPPER = enum.auto()


@dataclass
class Fault:
    family: str
    weight: Weight
    line: Line
    kind: str = ""
    """This is `death` or `exception` when the failure family is unknown."""
    process: str | None = None
    pid: int | None = None
    rank: int | None = None
    where: str = ""
    vllms_frame: str = ""
    raised: Raised | None = None
    was_survived: bool = False
    """vLLM logged this error during a start, and nothing said that it was fatal."""


def fault_at(
    family: str, weight: Weight, line: Line, kind: str = "", raised: Raised | None = None
) -> Fault:
    """A line that reports a death names the dead process, and not its writer."""
    if dead := _DEAD.search(line.message):
        pid = int(dead[2]) if dead[2] else None
        return Fault(family, weight, line, kind, dead[1], pid, rank_in(dead[1]))
    fault = Fault(family, weight, line, kind, line.process, line.pid, rank_in(line.process))
    if fault.rank is None and (rank := re.search(r"\[rank(\d{1,9})\]", line.text)):
        fault.rank = int(rank[1])
    if raised:
        fault.raised, fault.where, fault.vllms_frame = raised, raised.where, raised.vllms_frame
    return fault
