"""Launches a Triton kernel on the PTX executor, which checks every access that it makes."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_vllm_guard.simulator.cuda import execution, runtime
from pytest_vllm_guard.simulator.triton import compiler

_FLOATS = {"fp32": ctypes.c_float, "fp64": ctypes.c_double}
_UNPACKED = re.compile("'(tensordesc|fp16|bf16)")
_SCRATCH_POINTERS = [bytes(8)] * 2

_is_avoided = contextvars.ContextVar("is_avoided", default=False)
_texts: dict[str, bytes | None] = {}
"""This has each compiled kernel's PTX, or None if the PTX executor cannot run it."""


@contextlib.contextmanager
def avoiding() -> Iterator[None]:
    """Within this, the interpreter runs every kernel. It has no warps, and so no races."""
    token = _is_avoided.set(True)
    try:
        yield
    finally:
        _is_avoided.reset(token)


def launch(kernel: Any, grid: Sequence[int], arguments: dict[str, Any]) -> Any:
    """Returns the compiled kernel, or None, with no launch, if the PTX executor cannot run it."""
    if _is_avoided.get():
        return None
    compiled = compiler.compile_kernel(kernel, arguments)
    if compiled.hash not in _texts:
        _texts[compiled.hash] = _executable_text(compiled)
    if (text := _texts[compiled.hash]) is None:
        return None
    packed = [
        each
        for name, kind in compiled.src.signature.items()
        for each in _pack(kind, arguments.get(name, kernel.signature.parameters[name].default))
    ]
    needs = compiler.Needs.of(compiled)
    is_cooperative = getattr(compiled.metadata, "launch_cooperative_grid", False)
    runtime.launch_compiled(
        compiled.name, grid, *needs, text, packed + _SCRATCH_POINTERS, is_cooperative
    )
    return compiled


def _executable_text(compiled: Any) -> bytes | None:
    metadata = compiled.metadata
    has_scratch = getattr(metadata, "global_scratch_size", 0)
    if (
        metadata.num_ctas > 1
        or has_scratch
        or _UNPACKED.search(str(compiled.src.signature.values()))
    ):
        return None
    text: bytes = compiled.asm["ptx"].encode()
    return text if execution.knows_all_of(text, compiled.name) else None


def _pack(kind: Any, value: Any) -> Iterator[bytes]:
    if isinstance(kind, tuple):
        for each in zip(kind, value, strict=True):
            yield from _pack(*each)
    elif kind in _FLOATS:
        yield bytes(_FLOATS[kind](value))
    elif kind != "constexpr":  # the kernel reads as many of the low bytes as its type has
        number = value.data_ptr() if hasattr(value, "data_ptr") else int(value or 0)
        yield bytes(ctypes.c_uint64(number))
