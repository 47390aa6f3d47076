"""Holds and formats the stack traces of a process that died or was inspected."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from pytest_vllm_guard.core.findings import Finding, FindingKind, blame
from pytest_vllm_guard.core.secrets import hide_secrets
from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.isolation.reaper import ROLE_VARIABLE

_MOST_FRAMES = 20
_MOST_THREADS = 8
_LONGEST_COMMAND = 200
_RUNTIME = re.compile(r"lib(c|gcc_s|pthread|stdc\+\+|crash_recorder)[.-]|ld-linux|\[|\?")
_INTERPRETER = re.compile(r"(lib)?python[\d.]*t?(\.so.*)?$|libffi|_ctypes\.")
_RUNNER = re.compile(r"/(_pytest|pluggy)/")


class NativeFrame(NamedTuple):
    library: str
    function: str

    def __str__(self) -> str:
        return f"{self.function} ({Path(self.library).name})"

    def is_in(self, libraries: re.Pattern[str]) -> bool:
        return bool(libraries.match(Path(self.library).name))


class PythonFrame(NamedTuple):
    path: str
    line: str
    function: str

    def __str__(self) -> str:
        return f'File "{self.path}", line {self.line} in {self.function}'


@dataclass(frozen=True)
class Thread:
    """Holds one thread's frames, innermost first."""

    native: tuple[NativeFrame, ...] = ()
    python: tuple[PythonFrame, ...] = ()

    @property
    def culprit(self) -> NativeFrame | None:
        """Skips the C library's frames, since its caller says more about an abort or a lock."""
        return next((frame for frame in self.native if not frame.is_in(_RUNTIME)), None)

    def lines(self) -> Iterator[str]:
        python = self.python[:1] + tuple(
            itertools.takewhile(lambda frame: not _RUNNER.search(frame.path), self.python[1:])
        )
        for title, frames in (("Native", self._telling_native_frames()), ("Python", python)):
            runs = [(frame, len(list(run))) for frame, run in itertools.groupby(frames)]
            if runs:
                yield f"{title} stack (most recent call first):"
            for frame, count in runs[: _MOST_FRAMES if title == "Native" else None]:
                yield f"  {frame}" + (f", {count} times" if count > 1 else "")

    def _telling_native_frames(self) -> tuple[NativeFrame, ...]:
        """Drops the interpreter's outer frames, which only repeat the Python stack trace."""
        frames = tuple(frame for frame in self.native if "libcrash_recorder" not in frame.library)
        left_the_interpreter = False
        for index, frame in enumerate(frames):
            inside = frame.is_in(_INTERPRETER)
            if index and inside and (left_the_interpreter or "EvalFrame" in frame.function):
                return frames[:index]
            left_the_interpreter |= not inside and not frame.is_in(_RUNTIME)
        return frames


@dataclass
class ProcessStacks:
    pid: int
    command: str = ""
    threads: list[Thread] = field(default_factory=list)
    """The thread that faulted comes first, or else the main thread."""
    missing: list[str] = field(default_factory=list)
    """Each entry says what could not be read, and why."""
    state: str = "still running"

    @property
    def name(self) -> str:
        return f"process {self.pid}" + (f" ({one_line(self.command)})" if self.command else "")

    def finding(self, kind: FindingKind, symptom: Symptom) -> Finding:
        frames = (frame for thread in self.threads for frame in thread.python)
        where = blame((frame.path, frame.function) for frame in frames)
        finding = Finding.of(kind, symptom, where)
        culprit = self.threads[0].culprit if self.threads else None
        if culprit is None or culprit.is_in(_INTERPRETER):
            return finding
        return replace(finding, library=Path(culprit.library).name, function=culprit.function)

    def describe(self) -> str:
        texts = ["\n".join(thread.lines()) for thread in self.threads]
        blocks = texts[:1]
        others = Counter(filter(None, texts[1:]))
        for text, count in itertools.islice(others.items(), _MOST_THREADS):
            blocks.append(
                f"{'Another thread' if count == 1 else f'{count} other threads'}:\n{text}"
            )
        if len(others) > _MOST_THREADS:
            blocks.append(f"{len(others) - _MOST_THREADS} more stacks are left out.")
        blocks += [f"Missing: {lack}." for lack in self.missing]
        return "\n\n".join(filter(None, blocks))


def one_line(command: str) -> str:
    if ROLE_VARIABLE in command:
        return "a fork of the test's Python"
    text = " ".join(
        hide_secrets(command.replace("\0", " ").encode(errors="replace").decode().split())
    )
    return text if len(text) <= _LONGEST_COMMAND else f"{text[:_LONGEST_COMMAND]}..."
