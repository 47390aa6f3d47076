"""Limits the work of one test, and ends a program once a kernel's output is missing.

Work is counted in the time that the PTX executor takes for a multiplication of attention.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.simulator.cuda import execution, log
from pytest_vllm_guard.simulator.cuda.runtime import library

_WORK_OF_A_STEP = 100


@contextlib.contextmanager
def limited_to(work: float) -> Iterator[None]:
    steps_left = library().guard_steps_left()
    steps_left[0] = work / _WORK_OF_A_STEP
    try:
        yield
    finally:
        steps_left[0] = math.inf


def has_stopped() -> bool:
    return bool(library().guard_has_stopped())


def spend(work: float, name: str) -> None:
    """Call it before the work. It raises if that is too much, or would read a missing output."""
    __tracebackhide__ = True
    if has_stopped():
        endings = map(execution.parse_ending, log.peek("ending"))
        raise next((each.error() for each in endings), NotChecked("an earlier kernel did not run"))
    steps_left = library().guard_steps_left()
    steps_left[0] -= work / _WORK_OF_A_STEP
    if steps_left[0] < 0:
        raise execution.stop("budget", name)
