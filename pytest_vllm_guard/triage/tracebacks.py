"""Finds the first Python exception in a vLLM log."""

from __future__ import annotations

import re

from pytest_vllm_guard.datatypes.results import blame

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PREFIX = re.compile(r"((?:\([\w:]+ pid=\d+\) )*)(?:[A-Z]+ [\d-]+ [\d:.]+ \[[^\]]+\] ?)?")
_FRAME = re.compile(r'\s*File "(.+)", line \d+, in (.+)')
_EXCEPTION = re.compile(r"(?:[\w]+\.)*(\w+(?::.*)?)$")
_LONGEST = 600


def first_exception(log: str) -> str | None:
    """As `Type: message (at file in function)`. Those after it mostly only pass it on."""
    frames: dict[str, list[tuple[str, str]]] = {}  # by process, as their lines interleave
    lines = [_split(line) for line in _COLOUR.sub("", log).splitlines() if "WARNING" not in line]
    for index, (process, text) in enumerate(lines):
        if text.startswith("Traceback (most recent call last)"):
            frames[process] = []
        elif process in frames and (frame := _FRAME.match(text)):
            frames[process].append((frame[1], frame[2]))
        elif frames.get(process) and (exception := _EXCEPTION.match(text)):
            message = exception[1]
            if message.startswith("ValidationError"):  # pydantic says why on the next line
                message += "".join(rest for _, rest in lines[index + 1 : index + 2])
            message = " ".join(message.split())[:_LONGEST]
            return f"{message} (at {blame(reversed(frames[process]))})"
    return None


def _split(line: str) -> tuple[str, str]:
    prefix = _PREFIX.match(line)
    assert prefix
    return prefix[1], line[prefix.end() :]
