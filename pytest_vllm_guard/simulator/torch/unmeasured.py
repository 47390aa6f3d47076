"""Marks the times and the statistics of memory that a command gets, which we did not measure.

The mark follows a value through arithmetic, so that a failure can be traced back to it.
"""

from __future__ import annotations

import math
import numbers
import struct
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

TIME = "time"
MEMORY = "the memory of tensors"

# A processor hands on a NaN's payload, so this mark also survives numpy and torch.
_PAYLOAD = 0x2A5A5A
_BITS = 0x7FF8 << 48 | _PAYLOAD << 29
_MOST_DECISIONS = 1000  # pytest takes some of its own as it explains a failure
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_ALONE = ("neg", "pos", "abs", "round", "floor", "ceil", "trunc")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


@dataclass(frozen=True)
class Decision:
    """A marked value was taken for true or false at this line."""

    frame: int
    code: object
    line: int
    outcome: bool
    what: str


_latest: deque[Decision] = deque(maxlen=_MOST_DECISIONS)


class _Marked:
    what: str
    plain: type[Any]

    def __bool__(self) -> bool:
        outcome, frame = bool(self.plain.__bool__(self)), sys._getframe(1)
        _latest.append(Decision(id(frame), frame.f_code, frame.f_lineno, outcome, self.what))
        return outcome

    def __int__(self) -> int:
        return int(self.plain.__int__(self))  # for NaN it raises, and the traceback shows the mark

    def __hash__(self) -> int:
        return super().__hash__()


class _Float(_Marked, float):
    plain = float


class _Integer(_Marked, int):
    plain = int


class _Truth(_Integer):
    def __repr__(self) -> str:
        return repr(bool(int(self)))


def marked(value: Any, what: str) -> Any:
    """Marks a number, or each number of a dictionary."""
    if isinstance(value, dict):
        return {name: marked(each, what) for name, each in value.items()}
    kind = {bool: _Truth, int: _Integer, float: _Float}.get(type(value))
    if kind is None:
        return value
    number = kind(value)
    number.what = what
    return number


def no_time() -> float:
    time: float = marked(struct.unpack("d", struct.pack("Q", _BITS))[0], TIME)
    return time


def mark_of(value: object) -> str | None:
    if isinstance(value, _Marked):
        return value.what
    if isinstance(value, numbers.Real) and not isinstance(value, int) and math.isnan(value):
        (bits,) = struct.unpack("Q", struct.pack("d", value))
        return TIME if bits & ~(1 << 63) == _BITS else None
    return None


def decision_in(frame: FrameType) -> Decision | None:
    """Returns the latest decision that this frame took."""
    own = (each for each in list(_latest)[::-1] if each.frame == id(frame))
    return next((each for each in own if each.code is frame.f_code), None)


def _marking(name: str) -> Callable[..., Any]:
    def operation(self: Any, *others: Any) -> Any:
        # An integer leaves a float to the float's own method, which knows nothing of the mark.
        is_float = self.plain is float or any(isinstance(each, float) for each in others)
        kind, own = (float, float(self)) if is_float else (int, self)
        return marked(getattr(kind, name)(own, *others), self.what)

    return operation


for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), *_ALONE, *_COMPARISONS):
    setattr(_Marked, f"__{_name}__", _marking(f"__{_name}__"))
