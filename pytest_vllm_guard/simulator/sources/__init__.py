"""Runs vLLM's C++ kernels from their source, since its wheel has most as machine code only."""

from __future__ import annotations

import os
from collections.abc import Iterable

SOURCE_VARIABLE = "GUARD_SIMULATED_SOURCE"
"""This is the path of vLLM's `csrc/`, or empty."""

file_of: dict[str, str] = {}
"""For the symbol of each kernel that has been compiled, this has its file below `csrc/`."""


def has_source() -> bool:
    return bool(os.environ.get(SOURCE_VARIABLE))


def compiled_files(symbols: Iterable[str]) -> list[str]:
    return sorted({file_of[symbol] for symbol in symbols if symbol in file_of})
