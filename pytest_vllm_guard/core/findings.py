"""Says why a test failed, in words that are the same on every machine."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

from pytest_vllm_guard.datatypes.errors import CheckFailed, Symptom

FindingKind = Literal["crash", "hang", "check", "exception", "harness"]

SIMULATED_DISPATCH = tuple(
    f"pytest_vllm_guard/simulator/torch/{name}.py"
    for name in ("launched", "steered", "host_tensors")
)
"""torch raises its own errors through these files."""
_LONGEST_MESSAGE = 300

CRASHED, KILLED, STILL_COMPILING = "crashed", "killed", "timeout.compiling"
"""These are codes. The first two have the values `signal` and `cause`."""
BY_THE_OOM_KILLER = "oom"
OF_A_DESCENDANT = "descendant"

# A number that says which fault it is stays. So does one inside a name, as in `fa3` or `int32`.
_NAMING_NUMBER = r"(?i:\b(?:status|signal|code|errno|error|xid)\b[ :=(]*-?\d+)"
_DIGEST = r"\b0x[0-9a-f]+|-[0-9a-f]{8}\b|\b[0-9a-f]{16,}\b"
_VARYING_NUMBER = r"-?\b\d+(?:\.\d+)?(?:e[-+]\d+|(?:x\d+)+)?"
_REGISTER = r"%[a-z]+\d+"
_NUMBER = re.compile(f"({_NAMING_NUMBER})|{_DIGEST}|{_VARYING_NUMBER}|{_REGISTER}")


@dataclass(frozen=True)
class Finding:
    """Why a test failed."""

    kind: FindingKind
    summary: str
    """This has the text of each symptom."""
    where: str = ""
    """This is the innermost Python frame, written as `file in function`."""
    library: str = ""
    function: str = ""
    """This and `library` name the native frame that crashed or hung."""
    code: str = ""
    """This is the code of the first symptom."""
    symptoms: tuple[Symptom, ...] = ()
    """The one that ended the test comes first."""

    def __post_init__(self) -> None:
        if not self.symptoms:
            vars(self)["symptoms"] = (Symptom(self.summary, self.code),)

    @classmethod
    def of(cls, kind: FindingKind, symptom: Symptom, where: str = "") -> Finding:
        return cls(kind, "", where).having([symptom])

    @classmethod
    def of_check(cls, failure: CheckFailed, where: str = "") -> Finding:
        return cls("check", "", where).having(failure.symptoms).rewritten(shorten_paths)

    def having(self, symptoms: Sequence[Symptom]) -> Finding:
        summary = _in_words(symptoms, "; ")
        return replace(self, summary=summary, code=symptoms[0].code, symptoms=tuple(symptoms))

    def rewritten(self, rewrite: Callable[[str], str]) -> Finding:
        """Changes each text that it quotes, as to hide a secret."""

        def of(symptom: Symptom) -> Symptom:
            values = {name: rewrite(value) for name, value in symptom.values.items()}
            return replace(symptom, text=rewrite(symptom.text), values=values)

        return self.having([of(each) for each in self.symptoms])

    @property
    def parts(self) -> list[Finding]:
        """Returns a finding for each symptom. The kind and the frames are those of the first."""
        first, *others = (replace(each, came_first=False) for each in self.symptoms)
        return [self.having([first]), *(Finding.of("check", each) for each in others)]

    @property
    def parts_in_order(self) -> list[Finding]:
        first, *others = self.parts
        return [*others, first] if any(e.came_first for e in self.symptoms) else [first, *others]

    def adding(self, parts: Iterable[Finding]) -> Finding:
        more = (replace(each.symptoms[0], text=str(each)) for each in parts)
        return self.having([*self.symptoms, *more])

    def abridged(self) -> Finding:
        """Keeps only what ended the test, and what had gone wrong first."""
        return self.having([self.symptoms[0], *(e for e in self.symptoms if e.came_first)])

    @property
    def cause(self) -> str:
        """Returns a key that is equal for failures that differ only in their numbers."""
        return f"{self.kind}: {'; '.join(map(key_of, self.symptoms))} {self.function} {self.where}"

    @property
    def was_killed(self) -> bool:
        """Whether a signal ended a process that had made no fault of its own."""
        return self.code == KILLED

    @property
    def ran_out_of_memory(self) -> bool:
        return any(each.values.get("cause") == BY_THE_OOM_KILLER for each in self.symptoms)

    @property
    def is_of_a_descendant(self) -> bool:
        return OF_A_DESCENDANT in self.symptoms[0].clues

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


def key_of(symptom: Symptom) -> str:
    """Only words that are not ours are part of the key."""
    if not symptom.code:
        return without_numbers(symptom.text)
    values = (f"{name}={value}" for name, value in sorted(symptom.values.items()))
    return without_numbers(" ".join([symptom.code, *symptom.clues, *values]))


def fail_with(failures: Iterable[CheckFailed | Symptom], details: str = "") -> CheckFailed:
    """Makes one failure of several, with a line for each. A known bug must explain them all."""
    lists = ([each] if isinstance(each, Symptom) else each.symptoms for each in failures)
    symptoms = list(dict.fromkeys(each for listed in lists for each in listed))
    lines = _in_words(symptoms, "\n").removeprefix(f"{symptoms[0].check}: ")
    joined = CheckFailed(symptoms[0].check, f"{lines}\n\n{details}".rstrip())
    joined.symptoms = symptoms
    return joined


def _in_words(symptoms: Sequence[Symptom], separator: str) -> str:
    first, *others = symptoms
    return first.text + "".join(
        f"; before that, {each.text}" if each.came_first else f"{separator}also, {each.text}"
        for each in others
    )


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
        if short.endswith(".py") and not short.endswith(("torch/_ops.py", *SIMULATED_DISPATCH)):
            return f"{short} in {function}"
    return ""


def message_of(error: BaseException) -> str:
    """Returns `Type: message` on one line. An `assert` with no message is quoted in its place."""
    message = str(error).partition("\n\nTraceback")[0]
    if isinstance(error, AssertionError) and not message and error.__traceback__:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        text = "".join(linecache.getlines(frame.filename))
        message = _assertion_at(text, frame.lineno) or frame.line or ""
    return " ".join(f"{type(error).__name__}: {message}".split()).removesuffix(":")


@functools.lru_cache(1)  # a library's file is slow to parse, and several plugins ask
def _assertion_at(text: str, line: int | None) -> str | None:
    """Quotes the whole statement, of which a frame may have any line."""
    with contextlib.suppress(SyntaxError):  # the file has changed, or is not Python
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Assert):
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                if line in lines:
                    return ast.unparse(node)
    return None


def locate(error: BaseException) -> str:
    return f"{message_of(error)[:_LONGEST_MESSAGE]} (at {origin_of(error)})"


def raised_in(check: str, error: BaseException) -> CheckFailed:
    return CheckFailed(check, locate(error), "raised", error=locate(error))


def origin_of(error: BaseException) -> str:
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return blame((frame.filename, frame.name) for frame in frames)
