"""Has the stand-in runtime execute kernels from their PTX, and says how they ended."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.demangling import readable_names
from pytest_vllm_guard.core.errors import HarnessError, SetupError
from pytest_vllm_guard.simulator.build.executor import build_executor
from pytest_vllm_guard.simulator.cuda.runtime import library

_MOST_THREADS = 8
_MOST_STEPS = 1 << 28
"""In one block: some seconds' worth."""


@dataclass(frozen=True)
class Ending:
    kind: str
    """`fault`, `unknown` for what is not modelled, or `binary` for a lack of PTX."""
    kernel: str
    why: str


@contextlib.contextmanager
def executing(threads: int | None = None, executor: Path | None = None) -> Iterator[None]:
    """After a kernel that does not finish, the others are only logged."""
    library().guard_limit_executor(threads or _share_of_cores(), ctypes.c_uint64(_MOST_STEPS))
    with _using(_load(executor).guard_execute):
        yield


def paused() -> contextlib.AbstractContextManager[None]:
    return _using(None)


def take_ending() -> Ending | None:
    """Of a kernel that ended early since the last call."""
    text = library().guard_take_ending().decode(errors="replace")
    if not text:
        return None
    kind, kernel, why = text.split("\t", 2)
    return Ending(kind, short_name(kernel), why)


def short_name(mangled: str) -> str:
    """Without its namespaces and template arguments."""
    (name,) = readable_names([mangled])
    return name.rpartition("::")[2]


@contextlib.contextmanager
def _using(executor: object) -> Iterator[None]:
    earlier = library().guard_swap_executor(executor)
    try:
        yield
    finally:
        library().guard_swap_executor(ctypes.c_void_p(earlier))


@functools.cache
def _load(path: Path | None) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path or build_executor()))
    except SetupError as error:
        raise HarnessError(str(error)) from error


def _share_of_cores() -> int:
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    return max(1, min(len(os.sched_getaffinity(0)) // workers, _MOST_THREADS))
