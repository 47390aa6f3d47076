"""Writes to the paths that options name, and never over a file that is not an output of ours."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import cannot_write, real, writable, write_whole

_OPENING_BYTES = 1024
_STANDARD = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")


@dataclass(frozen=True)
class Kind:
    name: str
    opening: bytes
    """This pattern matches how such a file begins, whichever release wrote it."""

    def is_of(self, path: Path) -> bool:
        """Whether this is a plain file of this kind."""
        with contextlib.suppress(OSError):
            if path.is_file():
                with path.open("rb") as file:
                    return bool(re.match(self.opening, file.read(_OPENING_BYTES), re.DOTALL))
        return False


RECORD = Kind("run record", rb'\{\s*"format_version": ?\d+,\s*"tool_version":')
HTML = Kind("HTML report", rb"\s*<!DOCTYPE html>.*<title>vllm-guard: ")
MARKDOWN = Kind("Markdown summary", rb"## vllm-guard: ")
JUNIT = Kind("JUnit report", rb"<\?xml [^>]*>\s*<testsuites?\b")


@dataclass(frozen=True)
class Output:
    path: Path
    kind: Kind

    def check(self) -> None:
        """Raises unless it can be written with no loss, so a bad path fails before the work."""
        if not is_stream(self.path):
            self.refuse_another_file()
            writable(self.path)

    def refuse_another_file(self) -> None:
        with contextlib.suppress(OSError):  # writing says why
            if self.path.is_file() and self.path.stat().st_size and not self.kind.is_of(self.path):
                raise SetupError(
                    f"{self.path} exists and is no {self.kind.name} of ours, so it is not "
                    "overwritten; choose another path, or remove it"
                )

    def remove_stale(self) -> None:
        """Removes an earlier run's file, which would pass for this run's if that failed."""
        try:
            if not is_stream(self.path) and self.kind.is_of(self.path):
                real(self.path).unlink()
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def write(self, text: str) -> None:
        if not is_stream(self.path):
            self.refuse_another_file()  # it may have appeared during the work
            write_whole(self.path, text)
            return
        sys.stdout.flush()
        # Opened anew, a file behind a descriptor would get a position of its own.
        number = _descriptor(self.path)
        try:
            with open(self.path if number is None else os.dup(number), "wb") as file:  # noqa: PTH123
                file.write(text.encode(errors="replace"))
        except OSError as error:
            raise cannot_write(self.path, error) from error


def check_outputs(outputs: Iterable[Output], inputs: Iterable[Path | None] = ()) -> None:
    """Checks each output, and that it would overwrite no input and no other output."""
    taken = {real(path) for path in filter(None, inputs)}
    for output in outputs:
        if real(output.path) in taken and not is_stream(output.path):
            raise SetupError(
                f"{output.path} is named twice, and would be overwritten; choose another path"
            )
        output.check()
        taken.add(real(output.path))


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a terminal or a descriptor, which we write once, in place."""
    with contextlib.suppress(OSError):
        mode = path.stat().st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or _descriptor(path) is not None
    return False


def _descriptor(path: Path) -> int | None:
    if found := _DESCRIPTOR.fullmatch(_STANDARD.get(str(path), str(path))):
        return int(found[1])
    return _descriptor(path.parent / path.readlink()) if path.is_symlink() else None
