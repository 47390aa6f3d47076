"""Follows Python's tracebacks through a log, in which those of several processes interleave."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_vllm_guard.core.findings import blame
from pytest_vllm_guard.triage.lines import COLOUR, Line, parse

START = r"Traceback \(most recent call last\)"
CHAINS = r"During handling of the above exception|The above exception was the direct cause"
IGNORED = r"Exception ignored|Call stack:"
"""Python prints the next traceback, and carries on."""
FRAME = r", line \d+, in "
"""A log may begin within a traceback."""

_START = re.compile(START)
_FRAME = re.compile(r'File ["“]([^"”]{1,500})["”], line \d+,? in (\S{1,200})')
_IPYTHONS_FRAME = re.compile(r"File (\S{1,500}\.py):\d+(?:, in (?:[\w<>]+\.)*([\w<>]+)|$)")
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*((?![A-Z]+$)_?[A-Z]\w+(?::.*)?)$|(\w+\.\w*error: .*)")
_LOOKS_RAISED = re.compile(r"[\w.]*(Error|Exception|Interrupt)(: |\(['\"]|$)")
_INSTALLED = re.compile(r"^.*/(?:site|dist)-packages/(?:[^/]*\.egg/)?|^.*/(?=vllm/)")
_HAS_ITS_REASON_BELOW = re.compile(r"ValidationError|ExceptionGroup|(Error|Failed|Exception): .*:$")
_HAS_SOURCE_BELOW = re.compile(r"CompilationError: at \d|in the TorchScript interpreter\.$")
_CHAINS = re.compile(CHAINS)
_IGNORED = re.compile(IGNORED)
# vLLM survives an error in its usage report, a plugin's import, a clean-up or a log's handler.
_IS_HARMLESS = re.compile(
    r"vllm/usage/|in load_plugins_by_group$|\A\S+ in (__del__|_exitfunc|_run_finalizers)$"
    r"|multiprocessing/resource_tracker\.py|\A\S*/logging/__init__\.py in emit$",
    re.MULTILINE,
)
_SOURCE = (" ", "raise ", "-> ", "--> ", "---> ", "----> ")
_LONGEST = 600
_PATIENCE_LINES = 200
_MOST_FRAMES = 200
_MOST_WRITERS = 1000


@dataclass(frozen=True)
class Raised:
    line: Line
    message: str
    """The message has the form `Type: text`."""
    frames: list[tuple[str, str]]
    """Each has a file and a function, the outermost first."""
    statement: str = ""
    """This is the innermost frame's line of source."""
    chain: int = 0
    """In this line begins the first of the tracebacks that Python printed together."""
    was_ignored: bool = False

    @property
    def stack(self) -> str:
        return "\n".join(f"{file} in {function}" for file, function in self.frames)

    @property
    def is_harmless(self) -> bool:
        return self.was_ignored or bool(_IS_HARMLESS.search(self.stack))

    @property
    def where(self) -> str:
        return blame(reversed(self.frames))

    @property
    def vllms_frame(self) -> str:
        return blame(each for each in reversed(self.frames) if each[0].startswith("vllm/"))

    def __str__(self) -> str:
        return f"{self.message} (at {self.where})"


@dataclass
class _Open:
    start: Line
    chain: int
    was_ignored: bool
    frames: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=_MOST_FRAMES))
    margin: int = 0
    """The exception begins in this column, past any indentation or prefix that we do not know."""
    statement: str = ""
    silence: int = 0
    heading: tuple[Line, str] | None = None
    """This is the first line of an error whose reason is further down."""
    is_past_the_source: bool = False


def frame_in(message: str) -> tuple[str, str] | None:
    if not (frame := _FRAME.search(message) or _IPYTHONS_FRAME.match(message)):
        return None
    return _INSTALLED.sub("", frame[1].replace("\\", "/"), 1), frame[2] or "<module>"


class Tracebacks:
    def __init__(self) -> None:
        self._open: dict[tuple[int | None, str | None], _Open] = {}
        self._abandoned: list[Line] = []
        self._chains: dict[tuple[int | None, str | None], tuple[int, bool]] = {}
        """Each writer's last chain, and whether its next traceback belongs to it."""
        self._ignored: Line | None = None
        """This is the last line to announce a traceback that Python ignores."""

    def __bool__(self) -> bool:
        return bool(self._open)

    def has(self, line: Line) -> bool:
        """Says whether the line is a traceback's source code, which may quote any message."""
        current = self._open.get((line.pid, line.level))
        return current is not None and line.message[current.margin :].startswith(_SOURCE)

    def finish(self) -> tuple[list[Raised], list[Line]]:
        """Returns the errors that still wait for a reason, and the tracebacks with no end."""
        left = list(self._open.values())
        raised = [_raised(each, *each.heading) for each in left if each.heading]
        return raised, self._abandoned + [each.start for each in left if not each.heading]

    def feed(self, line: Line) -> Iterator[Raised]:
        key, text = (line.pid, line.level), line.message
        frame = None if line.is_routine else frame_in(text)
        for other, each in list(self._open.items()):
            each.silence = 0 if other == key and frame else each.silence + 1
            is_next = other == key and each.heading and _is_between_tracebacks(text)
            if is_next or each.silence > _PATIENCE_LINES:
                del self._open[other]
                if each.heading:
                    yield _raised(each, *each.heading)
                else:
                    self._abandoned[1:] = [each.start]
        current, raised = self._open.get(key), None
        if current and current.heading:
            raised = self._with_its_reason(current, line)
        elif not line.is_routine and _START.search(text):
            self._begin(line)
        elif frame and (current or ", in " in text):  # faulthandler's frames have no such comma
            current = current or self._begin(line)
            current.frames.append(frame)
            current.margin, current.statement = max(text.index("File ") - 2, 0), ""
        elif current:
            raised = self._within(current, line)
        elif key in self._chains and _CHAINS.search(text):
            self._chains[key] = self._chains[key][0], True
        elif _IGNORED.match(text):
            self._ignored = line
        if raised:
            yield raised

    def _begin(self, line: Line) -> _Open:
        key = line.pid, line.level
        chain, goes_on = self._chains.pop(key, (0, False))
        notice = self._ignored
        is_ignored = notice is not None and (notice.pid, notice.number + 1) == (
            line.pid,
            line.number,
        )
        self._open[key] = begun = _Open(line, chain if goes_on else line.number, is_ignored)
        if len(self._chains) > _MOST_WRITERS:
            del self._chains[next(iter(self._chains))]
        self._chains[key] = begun.chain, False
        return begun

    def _within(self, current: _Open, line: Line) -> Raised | None:
        text = line.message[current.margin :]
        if line.message[: current.margin].strip() and _LOOKS_RAISED.match(line.message):
            text = line.message
        if not (exception := _EXCEPTION.match(text)):
            current.statement = current.statement or text.strip()
            return None
        message = exception[1] or exception[2]
        if _HAS_ITS_REASON_BELOW.search(message) or _HAS_SOURCE_BELOW.search(message):
            current.heading = line, message
            return None
        return _raised(self._open.pop((line.pid, line.level)), line, message)

    def _with_its_reason(self, current: _Open, line: Line) -> Raised | None:
        assert current.heading
        first, message = current.heading
        reason = line.message[current.margin :]
        if not reason.strip() and "ExceptionGroup" not in message:
            return None
        is_pydantic = message.startswith("ValidationError")
        if is_pydantic and re.fullmatch(r"[\w.]+", reason):  # it names the field first
            current.heading = first, f"{message} {reason}"
            return None
        is_the_reason = _LOOKS_RAISED.match(reason) or current.is_past_the_source
        if _HAS_SOURCE_BELOW.search(message) and not is_the_reason:
            current.is_past_the_source |= reason.strip() == "^"  # Triton's source ends so
            return None
        del self._open[line.pid, line.level]
        if "ExceptionGroup" in message:
            return _raised(current, first, message)
        return _raised(current, line if is_pydantic else first, f"{message} {reason}")


def _raised(traceback: _Open, line: Line, message: str) -> Raised:
    text = " ".join(message.split())[:_LONGEST]
    frames, statement = list(traceback.frames), traceback.statement[:_LONGEST]
    return Raised(line, text, frames, statement, traceback.chain, traceback.was_ignored)


def _is_between_tracebacks(text: str) -> bool:
    return bool(_START.search(text) or _CHAINS.search(text))


def without_a_traceback(line: Line) -> Raised | None:
    """Reads an exception that a wrapper logged by itself, or whose frames were cut off."""
    exception = _LOOKS_RAISED.match(line.message) and _EXCEPTION.match(line.message)
    return Raised(line, exception[1][:_LONGEST], []) if exception and exception[1] else None


def first_exception(log: str) -> str | None:
    """Returns the first exception as `Type: message (at file in function)`.

    Later exceptions mostly just pass the first one on. Those that vLLM survives are skipped.
    """
    tracebacks = Tracebacks()
    for number, text in enumerate(re.sub(COLOUR, "", log).splitlines(), 1):
        for line in parse(text, "", number):
            for raised in tracebacks.feed(line):
                if not raised.is_harmless:
                    return str(raised)
    return next(map(str, tracebacks.finish()[0]), None)
