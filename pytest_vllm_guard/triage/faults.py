"""Describes a sign of a fault in a log, and how much weight it has."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from pytest_vllm_guard.triage.lines import Line


class Weight(enum.IntEnum):
    """The lowest weight decides a diagnosis. Between equal weights, the earlier fault does."""

    CAUSE = enum.auto()
    HINT = enum.auto()
    UNEXPLAINED = enum.auto()
    """This is an unknown exception, a silent death or a timeout. Any can cause the others."""
    ABORT = enum.auto()
    """A watchdog ends a process with an abort, which may be logged before its reason."""
    STALL = enum.auto()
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
