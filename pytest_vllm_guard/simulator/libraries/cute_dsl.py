"""Stops the CuTe DSL before it generates code, because NVIDIA's terms restrict running it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import NoPtx
from pytest_vllm_guard.simulator.cuda import execution, ledger
from pytest_vllm_guard.simulator.policy import policy


def install(_cutlass: ModuleType) -> None:
    seams.replace("simulator.cute_calls", _decline)  # `cute.compile` goes through it too


def install_in_builds(_compiler: ModuleType) -> None:
    seams.around("simulator.cute_builds", _compile)


def _compile(real: Callable[..., Any], own: Any, function: Any, *given: Any, **named: Any) -> Any:
    """Under a contract, the launcher goes on with a kernel that declines any other caller."""
    if execution.is_paused():
        return functools.partial(_decline, None, function)
    return real(own, function, *given, **named)


def _decline(_dsl: Any, function: Any, /, *_: Any, **__: Any) -> None:
    name = getattr(function, "__qualname__", type(function).__name__)
    if execution.is_paused():
        ledger.note_listed("CuTe DSL", name)
        return
    reason = f"{name} is written in the CuTe DSL, whose kernels need a real GPU"
    raise execution.stop("declined", name, reason) if policy().foreign else NoPtx(reason)
