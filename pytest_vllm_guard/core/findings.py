"""Says why a test failed, in words that are the same on every machine."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypedDict

FindingKind = Literal["crash", "hang", "check", "exception", "harness"]


@dataclass(frozen=True)
class Finding:
    """Why a test failed."""

    kind: FindingKind
    summary: str
    where: str = ""
    """This is the innermost Python frame, written as `file in function`."""
    library: str = ""
    function: str = ""
    """This and `library` name the native frame that crashed or hung."""

    @classmethod
    def of_check(cls, failure: AssertionError) -> Finding:
        return cls("check", shorten_paths(str(failure).partition("\n")[0]))

    @property
    def cause(self) -> str:
        """Returns a key that is equal for failures that differ only in their numbers."""
        summary = re.sub(r"0x[0-9a-f]+|-?[0-9]+|(?<=-)[0-9a-f]{8}\b", "N", self.summary)
        return f"{self.kind}: {summary} {self.function} {self.where}"

    @property
    def headline(self) -> str:
        return self.summary + (f", in {self.function} ({self.library})" if self.function else "")

    def __str__(self) -> str:
        text = self.summary + (f", in {self.function}" if self.function else "")
        return f"{text} (at {self.where})" if self.where else text


class Leak(TypedDict):
    """A process that a test left running."""

    pid: int
    command: str
    test: str | None


def shorten_paths(text: str) -> str:
    """Names files as they are imported, which is the same on every machine."""
    for folder in sorted(filter(None, sys.path), key=len, reverse=True):
        text = text.replace(f"{folder}/", "")
    return text


def blame(frames: Iterable[tuple[str, str]]) -> str:
    """Names the innermost Python frame outside torch's operator dispatch.

    `frames` holds (path, function) pairs, innermost first.
    """
    for path, function in frames:
        short = shorten_paths(path)
        if short.endswith(".py") and short != "torch/_ops.py":
            return f"{short} in {function}"
    return ""


def origin_of(error: BaseException) -> str:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return blame((frame.filename, frame.name) for frame in frames)
