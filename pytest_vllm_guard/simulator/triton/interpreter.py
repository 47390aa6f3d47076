"""Readies Triton's interpreter, which runs vLLM's own kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter


@functools.cache
def install() -> None:
    _accept_bools()
    libdevice.log1p = lambda x: tl.log(x.to(tl.float64) + 1).to(x.dtype)  # it has no libdevice
    _patch_the_language_once()
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)


def _accept_bools() -> None:
    """Triton 3.6 gives a Python bool int32 data under an int1 type, and then refuses it."""
    convert = interpreter._implicit_cvt

    def converting(argument: Any) -> Any:
        if not isinstance(argument, bool):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument]), tl.int1), tl.int1)

    interpreter._implicit_cvt = converting


class _Index(int):
    """Compiled, a loop's variable is a tensor. The interpreter's plain int has no `to`."""

    def to(self, dtype: Any) -> Any:
        return interpreter._implicit_cvt(int(self)).to(dtype)


def _loop(*bounds: Any, **_hints: Any) -> Iterator[_Index]:
    return map(_Index, range(*bounds))


def _patch_the_language_once() -> None:
    """Doing and undoing it at each launch is half of a step's time."""
    patch, patched = interpreter._patch_lang, set()
    scope = SimpleNamespace(restore=lambda: None)

    def patching(function: Any) -> Any:
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            patch(function)
            tl.range = _loop
        return scope

    interpreter._patch_lang = patching
