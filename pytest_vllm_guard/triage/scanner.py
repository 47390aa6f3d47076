"""Streams a log, and stops only at the lines that matter, so that Python sees few of them."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import re2

from pytest_vllm_guard.triage.lines import COLOUR, Line, parse

_COLOUR = re.compile(COLOUR.encode())
_BYTES = re.compile(rb'"MESSAGE":\[(\d{1,3}(?:,\d{1,3})*)\]')
_PROCESS = re.compile(rb"\(((?:Worker|VllmWorker|EngineCore|RayWorker)[\w =]{0,40}?) pid=(\d{1,9})")
# A longer line keeps only its start and the part around a match.
_LONGEST_LINE = 1 << 16
_KEPT = 1 << 11


class Listener(Protocol):
    def wanted(self) -> tuple[str, ...] | None:
        """Returns patterns for the next line that it wants, or None to get the very next line."""

    def hear(self, line: Line) -> None: ...

    def meet(self, name: str, pid: int) -> None:
        """Notes that a process wrote a line, even one that was not wanted."""


@functools.cache
def any_of(patterns: tuple[str, ...]) -> Any:
    options = re2.Options()
    options.encoding, options.never_capture = re2.Options.Encoding.LATIN1, True
    options.max_mem, options.log_errors = 32 << 20, False
    return re2.compile("|".join(patterns).encode(), options)


def scan(blocks: Iterable[bytes], file: str, listener: Listener) -> None:
    number = 1
    for block in _whole_lines(blocks):
        position = 0
        while position < len(block):
            patterns, hit = listener.wanted(), position
            if patterns is not None:
                found = any_of(patterns).search(block, position)
                hit = found.start() if found else len(block)
            start, end = _line_around(block, position, hit)
            for name, pid in set(_PROCESS.findall(block, position, start)):
                listener.meet(name.decode(), int(pid))
            number += block.count(b"\n", position, start)
            if end - start > _LONGEST_LINE:
                raw = (
                    block[start : start + _KEPT]
                    + block[max(hit - _KEPT, start + _KEPT) : hit + _KEPT]
                )
            else:
                raw = block[start:end]
            for line in parse(raw.decode(errors="replace"), file, number) if raw else ():
                listener.hear(line)
            number += block[end : end + 1] == b"\n"
            position = end + 1


def _line_around(block: bytes, lowest: int, hit: int) -> tuple[int, int]:
    """Finds a line's bounds. A carriage return ends a line, but does not count in its number."""
    if hit == len(block):
        return hit, hit
    start = max(lowest, block.rfind(b"\n", lowest, hit) + 1)
    start = max(start, block.rfind(b"\r", start, hit) + 1)
    end = block.find(b"\n", hit)
    end = len(block) if end < 0 else end
    carriage_return = block.find(b"\r", hit, end)
    return start, end if carriage_return < 0 else carriage_return


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        block = rest + block
        cut = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
        if len(block) - cut > _LONGEST_LINE:
            rest = block[cut : cut + _KEPT] + block[-_KEPT:]
        else:
            block, rest = block[:cut], block[cut:]
        yield _undecorated(block)
    yield _undecorated(rest)


def _undecorated(block: bytes) -> bytes:
    """Removes colour codes, and the no-break spaces of a log that was pasted from a web page."""
    if b"\xa0" in block:
        block = block.replace("\N{NO-BREAK SPACE}".encode(), b" ")
    if b'"MESSAGE":[' in block:  # journald's form for a line with colours
        block = _BYTES.sub(_spelt_out, block)
    has_colour = b"\x1b" in block or any_of((r"\[0(;0)?m",)).search(block)
    return _COLOUR.sub(b"", block) if has_colour else block


def _spelt_out(field: re.Match[bytes]) -> bytes:
    text = bytes(int(each) % 256 for each in field[1].split(b",")).decode(errors="replace")
    return b'"MESSAGE":' + json.dumps(text).encode()
