"""Gives the stand-in to code that opens NVIDIA's libraries with ctypes, past any preload."""

from __future__ import annotations

import ctypes
import re
from types import ModuleType
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import runtime

_REPLACED = re.compile(r"lib(cudart|nccl)\b")


def install(_torch: ModuleType) -> None:
    seams.around("simulator.symbols", _looking_up)


def _looking_up(look_up: Any, library: ctypes.CDLL, name: str) -> Any:
    path = str(library._name)
    if _REPLACED.search(path):
        function = look_up(library, name)  # an older library lacks what it lacks
        try:
            return look_up(ctypes.CDLL("libcuda.so.1"), name)
        except AttributeError:
            return function
    try:
        return look_up(library, name)
    except AttributeError:
        if "libnvidia-ml" in path and name.startswith("nvml"):
            # Its caller would take this for an old driver, and choose something else.
            runtime.gap(f"the simulated GPU does not model {name}", "unmodelled")
        raise
