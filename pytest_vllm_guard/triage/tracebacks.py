"""Follows Python's tracebacks through a log, in which those of several processes interleave."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pytest_vllm_guard.core.findings import blame
from pytest_vllm_guard.triage.lines import COLOUR, Line, parse

START = r"Traceback \(most recent call last\)"

_START = re.compile(START)
_FRAME = re.compile(r'[\s|]*File "(.+)", line \d+,? in (.+)')
_EXCEPTION = re.compile(r"(?:\w+\.)*(_?[A-Z]\w+(?::.*)?)$")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/|.*/(?=vllm/)")
_LONGEST = 600
_PATIENCE_LINES = 200


@dataclass(frozen=True)
class Raised:
    line: Line
    message: str
    """The message has the form `Type: text`."""
    where: str

    def __str__(self) -> str:
        return f"{self.message} (at {self.where})"


@dataclass
class _Open:
    frames: list[tuple[str, str]] = field(default_factory=list)
    silence: int = 0
    heading: str | None = None
    """This is the first line of a pydantic error, whose reason is on the next line."""


def frame_in(message: str) -> tuple[str, str] | None:
    frame = _FRAME.match(message)
    return (_INSTALLED.sub("", frame[1], 1), frame[2]) if frame else None


class Tracebacks:
    def __init__(self) -> None:
        self._open: dict[tuple[int | None, str | None], _Open] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def has(self, line: Line) -> bool:
        """Says whether the line is inside a traceback, where source code may quote any message."""
        return (line.pid, line.level) in self._open

    def feed(self, line: Line) -> Raised | None:
        key = line.pid, line.level
        for other, each in list(self._open.items()):
            each.silence = 0 if other == key and frame_in(line.message) else each.silence + 1
            if each.silence > _PATIENCE_LINES:
                del self._open[other]
        if _START.search(line.message) and not line.is_routine:
            self._open[key] = _Open()
        elif (current := self._open.get(key)) is not None:
            if frame := frame_in(line.message):
                current.frames.append(frame)
            elif current.heading:
                return self._close(line, current.heading + line.message)
            elif exception := _EXCEPTION.match(line.message):
                if not exception[1].startswith("ValidationError"):
                    return self._close(line, exception[1])
                current.heading = exception[1]
        return None

    def _close(self, line: Line, message: str) -> Raised:
        frames = self._open.pop((line.pid, line.level)).frames
        return Raised(line, " ".join(message.split())[:_LONGEST], blame(reversed(frames)))


def first_exception(log: str) -> str | None:
    """Returns the first exception as `Type: message (at file in function)`.

    Later exceptions mostly just pass the first one on.
    """
    tracebacks = Tracebacks()
    for number, text in enumerate(re.sub(COLOUR, "", log).splitlines(), 1):
        for line in parse(text, "", number):
            if raised := tracebacks.feed(line):
                return str(raised)
    return None
