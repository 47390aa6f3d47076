"""Keeps a test's output in files that the supervisor owns, so that it survives a crash."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import logging
import os
import sys
import tempfile
from typing import Any

import pytest

from pytest_vllm_guard import seams
from pytest_vllm_guard.isolation.processes import libc
from pytest_vllm_guard.isolation.pytest_internals import capture_into

_KEPT_AT_EACH_END = 100_000
_STREAMS = ("stdout", "stderr", "log")
_PUNCH_HOLE_AND_KEEP_SIZE = 3
_LINE_BUFFERED = 1


class OutputFiles:
    """The supervisor holds these files open and reads them."""

    def __init__(self) -> None:
        self._files = [tempfile.TemporaryFile() for _ in _STREAMS]  # noqa: SIM115
        self.descriptors = [file.fileno() for file in self._files]
        for descriptor in self.descriptors:  # so that writes start at 0 again after a truncation
            fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)

    def take(self) -> dict[str, str]:
        return dict(zip(_STREAMS, map(take_text, self.descriptors), strict=True))

    def drop_middles(self) -> None:
        """Frees the middle of each file, so that endless output cannot fill the disk."""
        for descriptor in self.descriptors:
            if (middle := os.fstat(descriptor).st_size - 3 * _KEPT_AT_EACH_END) > 0:
                span = map(ctypes.c_int64, (_KEPT_AT_EACH_END, middle))
                libc.fallocate(descriptor, _PUNCH_HOLE_AND_KEEP_SIZE, *span)

    def close(self) -> None:
        for file in self._files:
            file.close()


def take_text(descriptor: int) -> str:
    """Empties a file, and returns its head and tail."""
    size = os.fstat(descriptor).st_size
    if not size:
        return ""
    if size <= 2 * _KEPT_AT_EACH_END:
        text = os.pread(descriptor, size, 0).decode(errors="replace")
    else:
        head, tail = (
            os.pread(descriptor, _KEPT_AT_EACH_END, start).decode(errors="replace")
            for start in (0, size - _KEPT_AT_EACH_END)
        )
        text = _join(head, f"{size - 2 * _KEPT_AT_EACH_END:,} bytes", tail)
    os.ftruncate(descriptor, 0)
    return text


def clip(text: str) -> str:
    if len(text) <= 3 * _KEPT_AT_EACH_END:
        return text
    left_out = f"{len(text) - 2 * _KEPT_AT_EACH_END:,} characters"
    return _join(text[:_KEPT_AT_EACH_END], left_out, text[-_KEPT_AT_EACH_END:])


def _join(head: str, left_out: str, tail: str) -> str:
    return f"{head}\n[... {left_out} left out ...]\n{tail}"


class Redirection:
    """In the test process: makes pytest capture into those files, and print on the terminal."""

    def __init__(self, config: pytest.Config, files: list[int], terminal: list[int]) -> None:
        *captured, self._log = files
        self._has_logged = False
        for standard, name, file, real in zip(
            (1, 2), ("out", "err"), captured, terminal, strict=True
        ):
            os.dup2(real, standard)
            capture_into(config, name, file, real, functools.partial(take_text, file))
        if plugin := config.pluginmanager.get_plugin("logging-plugin"):
            self._copy_records_of(plugin.report_handler)

    def start_phase(self) -> None:
        """Empties the log file, because the previous phase's report already has its text."""
        if self._has_logged:
            self._has_logged = False
            os.ftruncate(self._log, 0)

    def _copy_records_of(self, handler: Any) -> None:
        def emit(keep_in_memory: Any, record: logging.LogRecord) -> None:
            start = handler.stream.tell()
            keep_in_memory(record)
            handler.stream.seek(start)
            self._has_logged = True
            with contextlib.suppress(OSError):
                os.write(self._log, handler.stream.read().encode(errors="replace"))

        seams.around("isolation.log_records", emit, on=handler)


def stop_buffering() -> None:
    """Line-buffers Python's and C's output, so that a crash loses no line that was printed."""
    flush()
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream:
            stream.reconfigure(line_buffering=True)
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _LINE_BUFFERED, 0)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    libc.fflush(None)
