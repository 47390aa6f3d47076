"""Says how the PTX executor settles what a GPU leaves to chance."""

from __future__ import annotations

import ctypes
import os
from typing import NamedTuple

from pytest_vllm_guard.simulator.cuda.runtime import library
from pytest_vllm_guard.simulator.policy import policy

_VARIABLE = "GUARD_SIMULATED_CHANCE"

ONE_BLOCK = 1
SOME_BLOCKS = 8
ALL_BLOCKS = 1 << 62
# ptx/executor.h explains these two.
IN_STEP = (1 << 64) - 1
NAN_WORD = 0xFFFF7FFF
LARGE_WORD = 0x47474747
"""A maximum or a comparison drops NaN, but not this, which is finite in every format."""


class Chance(NamedTuple):
    seed: int = 0
    """It orders blocks and warps. With 0, each goes by its number."""
    watched: int = 0
    """About so many blocks of each launch are watched for races, and also block 0."""
    unwritten: int = 0
    """Device memory that is allocated while kernels are executed starts as this word."""

    def variables(self) -> dict[str, str]:
        return {_VARIABLE: " ".join(map(str, self))}

    def apply(self) -> None:
        library().guard_set_chance(*map(ctypes.c_uint64, self))


def inherited() -> Chance:
    if given := os.environ.get(_VARIABLE):
        return Chance(*map(int, given.split()))
    return Chance(1, SOME_BLOCKS) if policy().foreign else Chance()
