"""Lets the work on streams be done as late as CUDA allows, which shows a missing wait."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable

from pytest_vllm_guard.simulator.cuda.runtime import library

_pending: dict[int, Callable[[], None]] = {}
_numbers = itertools.count()
_do_pending = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda number: _pending.pop(number)())


def delay(seed: int) -> None:
    """Finishes all work. The seed decides when later work is done; with 0, that is at once.

    Under any other, a stream mostly rests until the host or another stream waits for it.
    """
    library().guard_delay_work(ctypes.c_uint64(seed))


def work_is_late() -> bool:
    return bool(library().guard_work_is_late())


def catch_up() -> None:
    """Lets every stream finish its work."""
    import torch

    torch.cuda.synchronize()


def count_delayed() -> int:
    return int(library().guard_count_delayed())


def enqueue(stream: int, work: Callable[[], None]) -> None:
    _pending[number := next(_numbers)] = work
    library().guard_enqueue(ctypes.c_void_p(stream), _do_pending, number)


def await_stream(stream: int) -> None:
    library().guard_await(ctypes.c_void_p(stream))
