"""Makes a loop's variable a tensor in Triton's interpreter, as it is in a compiled kernel.

As a Python int it would never overflow, and would round a negative quotient down.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from pytest_vllm_guard import seams

# A rewritten kernel sees none of this module's names.
_RANGE = f"__import__('sys').modules[{__name__!r}]._tensor_range"


def install() -> None:
    seams.replace("triton.rewriter", _Transformer())


class _Transformer(interpreter.ASTTransformer):  # type: ignore[misc]
    def visit_For(self, loop: ast.For) -> ast.For:
        self.generic_visit(loop)
        call = loop.iter
        if isinstance(call, ast.Call) and ast.unparse(call.func).rpartition(".")[2] == "range":
            call.func = ast.parse(_RANGE, mode="eval").body
        return loop


def bounds_of(
    arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **_hints: Any
) -> tuple[Any, Any, Any]:
    """The parameters have Triton's names, because a kernel may pass them by keyword."""
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    return start, end, 1 if step is None else step


def _tensor_range(*arguments: Any, **named: Any) -> Iterator[Any]:
    bounds = bounds_of(*arguments, **named)
    values = range(*bounds)
    is_wide = any(isinstance(each, tl.tensor) and each.dtype.int_bitwidth == 64 for each in bounds)
    is_wide |= max(abs(values.start), abs(values.stop)) >= 1 << 31
    kind, numpy_kind = (tl.int64, np.int64) if is_wide else (tl.int32, np.int32)
    for value in values:
        yield tl.tensor(interpreter.TensorHandle(np.array([value], numpy_kind), kind), kind)
