"""Stands in for the kernel behind vLLM's cache write, which its wheel has as machine code only."""

from __future__ import annotations

from typing import Any

from pytest_vllm_guard.adapters.gpu import Gpu
from pytest_vllm_guard.adapters.inputs import FP8, scatter_rows
from pytest_vllm_guard.datatypes.errors import HarnessError
from pytest_vllm_guard.simulator import execution
from pytest_vllm_guard.simulator.tensors import EagerMode

_OPERATION = "_C_cache_ops::reshape_and_cache_flash"


class CacheWrites(EagerMode):
    """vLLM's launcher runs, and then torch moves the rows, with the very arguments that it got."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if operation.name() != _OPERATION:
            return operation(*args, **(kwargs or {}))
        if len(args) != 8 or kwargs or args[5] not in ("auto", "bfloat16", "float16", "fp8"):
            raise HarnessError(f"we do not recognise the arguments of {operation._schema}")
        with execution.paused():
            operation(*args)
        with self._gpu.direct(*args[:5], *args[6:]) as tensors:
            keys, values, key_cache, value_cache, slots, key_scale, value_scale = tensors
            used = (slots >= 0).nonzero()[:, 0]  # the others are padding
            for rows, cache, scale in (
                (keys, key_cache, key_scale),
                (values, value_cache, value_scale),
            ):
                stored = (rows[used].float() / scale).to(FP8) if args[5] == "fp8" else rows[used]
                scatter_rows(cache, slots[used], stored)
        return None
