"""Says why a test failed, in words that are the same on every machine."""

from __future__ import annotations

import ast
import contextlib
import itertools
import linecache
import re
import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

from pytest_vllm_guard.datatypes.errors import CheckFailed

FindingKind = Literal["crash", "hang", "check", "exception", "harness"]

_LONGEST_MESSAGE = 300

BEFORE = "; before that, "
_ALSO = "also, "
_NEXT_SYMPTOM = re.compile(f"{BEFORE}|; {_ALSO}")
# A number that says which fault it is stays. So does one inside a name, as in `fa3` or `int32`.
_NAMING_NUMBER = r"(?i:\b(?:status|signal|code|errno|error|xid)\b[ :=(]*-?\d+)"
_VARYING_NUMBER = r"\b0x[0-9a-f]+|-[0-9a-f]{8}\b|-?\b\d+(?:\.\d+)?(?:e[-+]\d+|(?:x\d+)+)?"
_REGISTER = r"%[a-z]+\d+"
_NUMBER = re.compile(f"({_NAMING_NUMBER})|{_VARYING_NUMBER}|{_REGISTER}")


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
        return cls("check", shorten_paths(f"; {_ALSO}".join(symptoms_in(failure))))

    @property
    def symptoms(self) -> list[Finding]:
        """Returns each thing that went wrong, the one that ended the test first."""
        first, *others = _NEXT_SYMPTOM.split(self.summary)
        return [replace(self, summary=first), *(Finding("check", each) for each in others)]

    @property
    def symptoms_in_order(self) -> list[Finding]:
        first, *others = self.symptoms
        return [*others, first] if BEFORE in self.summary else [first, *others]

    def adding(self, symptoms: Iterable[Finding]) -> Finding:
        return replace(self, summary=f"; {_ALSO}".join([self.summary, *map(str, symptoms)]))

    def abridged(self) -> Finding:
        """Keeps only what ended the test, and what had gone wrong first."""
        return replace(self, summary=self.summary.partition(f"; {_ALSO}")[0])

    @property
    def cause(self) -> str:
        """Returns a key that is equal for failures that differ only in their numbers."""
        return f"{self.kind}: {without_numbers(self.summary)} {self.function} {self.where}"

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


def without_numbers(text: str) -> str:
    return _NUMBER.sub(lambda number: number[1] or "N", text)


def fail_with(failures: Sequence[CheckFailed], details: str = "") -> CheckFailed:
    """Makes one failure of several, with a line for each. A known bug must explain them all."""
    first, *others = dict.fromkeys(each for failure in failures for each in symptoms_in(failure))
    lines = f"\n{_ALSO}".join([first.removeprefix(f"{failures[0].check}: "), *others])
    return CheckFailed(failures[0].check, f"{lines}\n\n{details}".rstrip())


def symptoms_in(failure: AssertionError) -> list[str]:
    first, *rest = str(failure).split("\n")
    others = itertools.takewhile(lambda line: line.startswith(_ALSO), rest)
    return [first, *(line.removeprefix(_ALSO) for line in others)]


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


def message_of(error: BaseException) -> str:
    """Returns `Type: message` on one line. An `assert` with no message is quoted in its place."""
    message = str(error).partition("\n\nTraceback")[0]
    if isinstance(error, AssertionError) and not message and error.__traceback__:
        message = _assertion_at(traceback.extract_tb(error.__traceback__)[-1])
    return " ".join(f"{type(error).__name__}: {message}".split()).removesuffix(":")


def _assertion_at(frame: traceback.FrameSummary) -> str:
    """Quotes the whole statement, of which the frame may have any line."""
    with contextlib.suppress(SyntaxError):  # the file has changed, or is not Python
        for node in ast.walk(ast.parse("".join(linecache.getlines(frame.filename)))):
            if isinstance(node, ast.Assert):
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                if frame.lineno in lines:
                    return ast.unparse(node)
    return frame.line or ""


def locate(error: BaseException) -> str:
    return f"{message_of(error)[:_LONGEST_MESSAGE]} (at {origin_of(error)})"


def origin_of(error: BaseException) -> str:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return blame((frame.filename, frame.name) for frame in frames)
