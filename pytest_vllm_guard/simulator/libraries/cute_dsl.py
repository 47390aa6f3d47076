"""Stops the CuTe DSL before it generates code, because NVIDIA's terms restrict running it."""

from __future__ import annotations

from types import ModuleType
from typing import Any, NoReturn

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import NoPtx
from pytest_vllm_guard.simulator.cuda import execution
from pytest_vllm_guard.simulator.policy import policy


def install(_cutlass: ModuleType) -> None:
    seams.replace("simulator.cute_calls", _decline)  # `cute.compile` goes through it too


def _decline(_dsl: Any, function: Any, *_: Any, **__: Any) -> NoReturn:
    name = getattr(function, "__qualname__", type(function).__name__)
    reason = f"{name} is written in the CuTe DSL, whose kernels need a real GPU"
    raise execution.stop("declined", name, reason) if policy().foreign else NoPtx(reason)
