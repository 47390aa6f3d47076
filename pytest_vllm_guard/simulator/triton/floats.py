"""Mends bf16 and fp8 in Triton's interpreter, which holds them as integers.

Unpatched, the interpreter multiplies bf16's raw bits, and truncates where a GPU rounds.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from pytest_vllm_guard import seams

_NARROW = {
    "bf16": (torch.bfloat16, torch.int16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.int8),
    "fp8e5": (torch.float8_e5m2, torch.int8),
}


def install() -> None:
    seams.around("triton.cast", _casting)
    seams.replace("triton.float_cast", InterpreterBuilder.cast_impl)
    seams.around("triton.arithmetic", _combining)
    seams.replace("triton.product", _multiplying)
    seams.assign("triton.bf16", [(InterpreterBuilder, "get_bf16", _constant)])


def _constant(_builder: Any, value: float) -> Any:
    return _narrowed(np.array([value]), tl.bfloat16)


def _casting(cast: Any, builder: Any, source: Any, to: Any, rounding: Any = None) -> Any:
    if rounding is not None and rounding.name != "RTNE":
        raise NotImplementedError(f"a conversion with the rounding mode {rounding.name}")
    if to.scalar.name in _NARROW:
        return _narrowed(_widened(source).data, to.scalar)
    return cast(builder, _widened(source), to)


def _combining(combine: Any, builder: Any, left: Any, right: Any, operation: Any) -> Any:
    if left.dtype.scalar.name not in _NARROW:
        return combine(builder, left, right, operation)
    result = combine(builder, _widened(left), _widened(right), operation)
    return result if result.data.dtype == bool else _narrowed(result.data, left.dtype.scalar)


def _multiplying(_builder: Any, left: Any, right: Any, addend: Any, *_precision: Any) -> Any:
    factors = (_widened(each).data.astype(addend.data.dtype) for each in (left, right))
    return TensorHandle(np.matmul(*factors) + addend.data, addend.dtype.scalar)


def _widened(handle: Any) -> Any:
    types = _NARROW.get(handle.dtype.scalar.name)
    if types is None:
        return handle
    bits = torch.from_numpy(handle.data.astype(f"int{8 * handle.data.itemsize}"))
    return TensorHandle(bits.view(types[0]).float().numpy(), tl.float32)


def _narrowed(values: Any, to: Any) -> Any:
    dtype, bits = _NARROW[to.name]
    wide = torch.from_numpy(values.astype(np.float32))
    if dtype.itemsize == 1:  # a GPU saturates
        wide = wide.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return TensorHandle(wide.to(dtype).view(bits).numpy().view(interpreter._get_np_dtype(to)), to)
