"""Mends what Triton's interpreter gets wrong or does slowly. It runs this platform's kernels."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import JITFunction, interpreter

from pytest_vllm_guard import seams

_apply = functools.partial(seams.assign, "triton.language")
_successors: dict[int, tuple[Any, Any]] = {}
"""By the id of each of the compiler's functions, this holds it and the interpreter's."""


def install() -> None:
    """Changes Triton's language once. Triton would do so again at each call of a function."""
    # The compiler binds parts of the language as it is imported, and must get the originals.
    importlib.import_module("triton.compiler.code_generator")
    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base]
    owners += [libdevice, JITFunction]
    before = [(owner, dict(vars(owner))) for owner in owners]
    interpreter._patch_lang(SimpleNamespace(__globals__={"language": tl, "core": tl.core}))
    _mend_the_language()
    for owner, members in before:
        for name, old in members.items():
            if callable(old) and (new := vars(owner)[name]) is not old:
                _successors[id(old)] = old, new
    seams.replace("triton.language_patcher", lambda _: SimpleNamespace(restore=lambda: None))
    seams.patch("triton.options", functools.partial(dataclasses.replace, sanitize_overflow=False))
    seams.around("triton.arguments", _accepting_bools)


@functools.cache
def _interpreted(function: Any) -> Any:
    _follow_aliases(sys.modules.get(function.__module__))
    return interpreter.InterpretedFunction(function)


@functools.cache
def _follow_aliases(module: ModuleType | None) -> None:
    """A module's `exp = tl.exp` has the compiler's function, and must change with the language."""
    for name, value in list(vars(module).items()) if module else ():
        if id(value) in _successors:
            _apply([(module, name, _successors[id(value)][1])])


def _mend_the_language() -> None:
    seams.replace("triton.range", _loop)
    seams.replace("triton.log1p", lambda x: tl.log(x.to(tl.float64) + 1).to(x.dtype))
    # A kernel calls other jitted functions, and some of those as methods of a tensor.
    seams.replace("triton.call", lambda self, *args, **named: _interpreted(self.fn)(*args, **named))
    _apply([(JITFunction, "__get__", _bind)])


def _bind(function: Any, tensor: Any, _owner: Any = None) -> Any:
    return function if tensor is None else functools.partial(function, tensor)


def _accepting_bools(convert: Any, argument: Any) -> Any:
    """Triton 3.6 gives a Python bool int32 data under an int1 type, and then refuses it."""
    if not isinstance(argument, bool):
        return convert(argument)
    return tl.tensor(interpreter.TensorHandle(np.array([argument]), tl.int1), tl.int1)


class _Index(int):
    """Gives a loop's variable the `to` method that it has as a tensor in a compiled kernel."""

    def to(self, dtype: Any) -> Any:
        return interpreter._implicit_cvt(int(self)).to(dtype)


def _loop(
    arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **_hints: Any
) -> Iterator[_Index]:
    """The parameters have Triton's names, because a kernel may pass them by keyword."""
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    return map(_Index, range(start, end, 1 if step is None else step))
