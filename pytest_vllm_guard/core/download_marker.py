"""Shows other processes that this one waits for a download, which is no hang."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator

DOWNLOADING = "guard-download"
"""A process has this name for as long as it waits."""

_PR_SET_NAME, _PR_GET_NAME = 15, 16


@contextlib.contextmanager
def downloading() -> Iterator[None]:
    prctl, usual = ctypes.CDLL(None).prctl, ctypes.create_string_buffer(16)
    prctl(_PR_GET_NAME, usual)
    prctl(_PR_SET_NAME, DOWNLOADING.encode())
    try:
        yield
    finally:
        prctl(_PR_SET_NAME, usual)
