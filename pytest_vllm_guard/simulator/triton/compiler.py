"""Compiles Triton kernels for a GPU that is not there.

It needs a process of its own, since Triton chooses between interpreter and compiler on import.
"""

from __future__ import annotations

import importlib
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pytest_vllm_guard.core.cache import cache_root
from pytest_vllm_guard.core.errors import CheckFailed, HarnessError

_WARP_SIZE = 32
_KERNEL_IS_AT_FAULT = 3


class Needs(NamedTuple):
    threads: int
    shared_memory: int


@dataclass(frozen=True)
class Variant:
    """A kernel with its arguments, in which each tensor's data type stands for it."""

    module: str
    name: str
    arguments: dict[str, Any]
    capability: tuple[int, int]
    key: str
    """Of all that decides its needs."""

    @property
    def result_file(self) -> Path:
        return cache_root() / "triton" / self.key


def needs_of(variants: Sequence[Variant]) -> list[Needs]:
    if new := {each.key: each for each in variants if not each.result_file.exists()}:
        done = subprocess.run(
            [sys.executable, "-m", __name__],
            input=pickle.dumps(list(new.values())),
            env={**os.environ, "TRITON_INTERPRET": "0"},
            stderr=subprocess.PIPE,
            check=False,
        )
        log = done.stderr.decode(errors="replace")
        print(log, file=sys.stderr)
        reason = log.strip().rpartition("\n")[2]
        if done.returncode == _KERNEL_IS_AT_FAULT:
            raise CheckFailed("compilation", reason)
        if done.returncode:
            raise HarnessError(f"Triton's compiler could not be run: {reason}")
    return [Needs(*map(int, each.result_file.read_text().split())) for each in variants]


class _AbsentDriver:
    def __init__(self, capability: tuple[int, int]) -> None:
        self._architecture = 10 * capability[0] + capability[1]

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, _device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self._architecture, _WARP_SIZE)


def _compile(variant: Variant) -> None:
    import triton
    from triton.errors import TritonError

    # First, or vLLM finds no driver and replaces Triton with a placeholder.
    kernel = getattr(importlib.import_module(variant.module), variant.name)
    triton.runtime.driver.set_active(_AbsentDriver(variant.capability))
    while not isinstance(kernel, triton.JITFunction):  # heuristics are in the arguments already
        kernel = kernel.fn
    mocks = {name: triton.MockTensor.wrap_dtype(value) for name, value in variant.arguments.items()}
    try:
        built = kernel.run(grid=(1,), warmup=True, **mocks).metadata
    except TritonError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().rpartition("\n")[2]
        print(f"{error}\n{variant.name} does not compile: {reason}", file=sys.stderr)
        sys.exit(_KERNEL_IS_AT_FAULT)
    draft = variant.result_file.with_suffix(f".{os.getpid()}")
    draft.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(f"{built.num_warps * _WARP_SIZE} {built.shared}")
    draft.replace(variant.result_file)


if __name__ == "__main__":
    for each in pickle.load(sys.stdin.buffer):
        _compile(each)
