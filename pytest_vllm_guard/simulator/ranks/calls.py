"""Describes what a rank tells the switch."""

from __future__ import annotations

from collections.abc import Hashable
from types import FrameType
from typing import NamedTuple

ADDRESS_VARIABLE = "GUARD_SIMULATED_SWITCH"

Stack = list[tuple[str, int, str]]
"""Each frame is a file, a line and a function. The innermost is first."""

_MOST_FRAMES = 80


class Call(NamedTuple):
    """One rank's part in a collective, or one end of a transfer."""

    line: Hashable
    """The calls that the seats make on one line are paired in their order."""
    seat: int
    seats: int
    name: str
    terms: str
    """All seats must agree on these, such as `512 bytes of bfloat16`."""
    data: bytes = b""
    needs: tuple[int, ...] = ()
    """The caller waits until these seats have come, and gets their data."""
    may_stay_open: bool = False
    """The caller's host goes on, as when a GPU only sends. Its peers may come much later."""
    is_transfer: bool = False

    def __str__(self) -> str:
        return " of ".join(filter(None, (self.name, self.terms)))


def terms_of(
    size: int, dtype: object, reduction: str | None = None, root: int | None = None
) -> str:
    """Only a reduction reads its bytes as numbers."""
    how = f" of {str(dtype).removeprefix('torch.')} ({reduction})" if reduction else ""
    return f"{size:,} bytes{how}{'' if root is None else f' with the root {root}'}"


def transfer(line: Hashable, rank: int, peer: int, sends: bool, name: str, size: int) -> Call:
    ends = (rank, peer) if sends else (peer, rank)
    return Call((line, ends), 0 if sends else 1, 2, name, terms_of(size, None), is_transfer=True)


def stack_of(frame: FrameType | None) -> Stack:
    stack: Stack = []
    while frame and len(stack) < _MOST_FRAMES:
        stack.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return stack
