"""Stands in for the kernel behind vLLM's cache write, which its wheel has as machine code only."""

from __future__ import annotations

from typing import Any

import torch

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.core.paging import write_rows
from pytest_vllm_guard.simulator.cuda import execution
from pytest_vllm_guard.simulator.ops.shadows import EagerMode, shadows

_OPERATION = "_C_cache_ops::reshape_and_cache_flash"


class CacheWrites(EagerMode):
    """vLLM's launcher runs, and then torch moves the rows, with the very arguments that it got."""

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if operation.name() != _OPERATION:
            return operation(*args, **(kwargs or {}))
        if len(args) != 8 or kwargs or args[5] not in ("auto", "bfloat16", "float16", "fp8"):
            raise HarnessError(f"we do not recognise the arguments of {operation._schema}")
        with execution.paused():
            operation(*args)
        with shadows([*args[:5], *args[6:]]) as tensors:
            keys, values, key_cache, value_cache, slots, key_scale, value_scale = tensors
            for rows, cache, scale in (
                (keys, key_cache, key_scale),
                (values, value_cache, value_scale),
            ):
                stored = (
                    (rows.float() / scale).to(torch.float8_e4m3fn) if args[5] == "fp8" else rows
                )
                write_rows(cache, slots, stored)
        return None
