"""Reads the text of a deployment's file, or of a stream, which can be read only once."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import MIB, read_text
from pytest_vllm_guard.deployment.held_files import hold
from pytest_vllm_guard.deployment.limits import LARGEST_FILE, LARGEST_MANIFESTS

STANDARD_INPUT = "-"
_COPY = "VLLM_GUARD_STREAM"


def text_of(path: Path, most_bytes: int = LARGEST_FILE, name: str | None = None) -> str:
    return checked(read_text(path, most_bytes), name or str(path))


def checked(text: str, name: str) -> str:
    """Every text passes here first, because a NUL marks a value that is not known."""
    if "\0" in text:
        raise SetupError(
            f"{name} has NUL bytes, so it is binary, UTF-32, or UTF-16 with no byte order "
            "mark; save it as UTF-8"
        )
    if "\r" in text.strip() and "\n" not in text.strip():
        raise SetupError(f"{name} ends its lines with CR alone; save it with LF line ends")
    return text


def limit_size(text: str, name: str) -> None:
    if len(text.encode()) > LARGEST_FILE:
        raise SetupError(
            f"{name} is larger than the limit of {LARGEST_FILE / MIB:g} MiB; "
            "check that it is the file that you meant"
        )


def is_stream(source: str) -> bool:
    if source == STANDARD_INPUT or source.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/fd/")):
        return True
    return os.path.exists(source) and Path(source).is_fifo()  # noqa: PTH110  # it may be long


def stream_text(source: str) -> str:
    if copy := os.environ.get(_COPY):
        return text_of(Path(copy), LARGEST_MANIFESTS, "the input")
    if source != STANDARD_INPUT:
        return text_of(Path(source), LARGEST_MANIFESTS)
    if sys.stdin is None or sys.stdin.isatty():
        raise SetupError("`-` reads standard input, and nothing is piped in; pipe the file to it")
    return checked(read_text(0, LARGEST_MANIFESTS), "the input")


def share_stream(source: str) -> None:
    """Keeps a private copy until this process ends, which it and its children read instead."""
    if _COPY not in os.environ and is_stream(source):
        os.environ[_COPY] = str(hold(stream_text(source)))
