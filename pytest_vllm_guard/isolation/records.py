"""Reads what native/records.c wrote about processes."""

from __future__ import annotations

import functools
import re
import signal
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.isolation.stacks import ProcessStacks, PythonFrame, Thread
from pytest_vllm_guard.isolation.symbols import name_frames

_NAME = re.compile(r"(\d+)-(\d+)\.(\w+)")
_THREAD = re.compile(r"^(Current thread|Thread) \S+.*\n((?:  .*\n?)+)", re.MULTILINE)
_FRAME = re.compile(r'  File "(.*)", line (\S+) in (.*)')
_NEAR_THE_STACK_BYTES = 1 << 16


@dataclass(frozen=True)
class Delivery:
    """Describes how a signal reached its process."""

    number: int
    sender: int | None = None
    fault_address: int | None = None
    overflowed_stack: bool = False
    in_main_thread: bool = True


@dataclass(frozen=True)
class Record:
    nanoseconds: int
    pid: int
    kind: str
    """This is `died`, `exited`, `stacks` (on request), `reaped` or faulthandler's `python`."""
    path: Path

    @functools.cached_property
    def _parts(self) -> dict[str, str]:
        pieces = re.split(r"\n@@(\w+)\n", self._text())
        return {"python": pieces[0], **dict(zip(pieces[1::2], pieces[2::2], strict=True))}

    def _text(self) -> str:
        return self.path.read_bytes().decode(errors="replace")

    def is_complete(self) -> bool:
        return "\n@@end\n" in self._text() if self.kind == "stacks" else bool(self._text())

    @functools.cached_property
    def _frames(self) -> list[list[int]]:
        """Lists (address, stack pointer, was interrupted) from our signal handler outwards."""
        rows = re.findall(r"^(\w+) (\w+) ([01])$", self._parts.get("native", ""), re.MULTILINE)
        return [[int(word, 16) for word in row] for row in rows]

    def delivery(self) -> Delivery | None:
        """Returns None if the process ended before it had written the signal down."""
        if reaped := self._parts.get("reaped"):
            return Delivery(int(reaped))
        if not self._parts.get("signal"):
            return None
        number, code, address, sender, in_main_thread = map(int, self._parts["signal"].split())
        pointers = [pointer for _, pointer, interrupted in self._frames if interrupted]
        faulted = code > 0 and number in (signal.SIGSEGV, signal.SIGBUS)
        passed_on_by_a_handler = len(pointers) > 1
        return Delivery(
            number,
            sender=sender if code <= 0 and not passed_on_by_a_handler else None,
            fault_address=address if faulted else None,
            overflowed_stack=faulted
            and any(abs(address - pointer) < _NEAR_THE_STACK_BYTES for pointer in pointers),
            in_main_thread=bool(in_main_thread),
        )

    def stacks(self) -> ProcessStacks:
        start = max((index for index, frame in enumerate(self._frames) if frame[2]), default=0)
        # A return address lies after its call, and so perhaps in the next function.
        addresses = [
            address if interrupted else address - 1
            for address, _, interrupted in (self._frames[start:])
            if address or interrupted
        ]
        native = name_frames(addresses, self._parts.get("maps", ""))
        current: tuple[PythonFrame, ...] = ()
        others = []
        for label, text in _THREAD.findall(self._parts["python"]):
            frames = tuple(PythonFrame(*frame) for frame in _FRAME.findall(text))
            if label == "Current thread":
                current = frames
            else:
                others.append(Thread(python=frames))
        threads = [Thread(native, current), *reversed(others)]  # the main thread comes last
        return ProcessStacks(self.pid, self._parts.get("command", ""), threads)


def read_records(folder: Path) -> list[Record]:
    """Returns the records in a folder, oldest first."""
    found = [
        Record(int(name[1]), int(name[2]), name[3], path)
        for path in folder.glob("*")
        if (name := _NAME.fullmatch(path.name))
    ]
    return sorted(found, key=lambda record: record.nanoseconds)
