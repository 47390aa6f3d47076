"""Runs a Triton kernel in Triton's interpreter, and mends what that gets wrong."""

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
from pytest_vllm_guard.core.errors import root_cause
from pytest_vllm_guard.simulator.cuda.runtime import gap, host_address
from pytest_vllm_guard.simulator.triton import floats, loops

_Change = tuple[Any, str, Any]
_apply = functools.partial(seams.assign, "triton.language")


def interpret(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
    """The kernel works in place, on the simulated GPU's memory."""
    __tracebackhide__ = True
    _mend_for_a_gpu()
    for_interpreter, for_compiler = _languages()
    _apply(for_interpreter)
    try:
        with seams.around("triton.arguments", _to_shadow):
            _InPlace(_interpreted(kernel.fn).rewrite(), kernel.arg_names, grid)(**arguments)
    except interpreter.InterpreterError as error:
        cause = root_cause(error)
        if isinstance(cause, AssertionError):  # an assertion in the kernel itself failed
            raise
        # The kernel has compiled, so it is the interpreter that lacks something.
        name = kernel.fn.__name__
        raise gap(f"Triton's interpreter cannot run {name}: {cause!r}") from error
    finally:
        _apply(for_compiler)


def prepare_for_cpu_tensors() -> None:
    """Prepares a process under TRITON_INTERPRET=1, which has no GPU and compiles nothing."""
    _apply(_languages()[0])


@functools.cache
def _mend_for_a_gpu() -> None:
    floats.install()
    loops.install()
    seams.replace("triton.pointers", _to_pointers)


def _to_pointers(_builder: Any, addresses: Any, to: Any) -> Any:
    """A kernel may load device addresses from a table. The interpreter needs their shadows'."""
    translate = np.vectorize(lambda each: int(each) and host_address(int(each)), [np.uint64])
    return interpreter.TensorHandle(translate(addresses.data), to.scalar)


def _to_shadow(convert: Any, argument: Any) -> Any:
    converted = convert(argument)
    if hasattr(argument, "data_ptr") and argument.data_ptr():
        converted.handle.data[:] = host_address(argument.data_ptr())
    return converted


class _InPlace(interpreter.GridExecutor):  # type: ignore[misc]
    """Runs on the shadows. Copying tensors to the CPU and back would touch a whole KV cache."""

    def _init_args_hst(self, positional: Any, named: Any) -> tuple[Any, Any]:
        return positional, named

    def _restore_args_dev(self, *_: Any) -> None:
        pass


@functools.cache
def _interpreted(function: Any) -> Any:
    _follow_aliases(sys.modules.get(function.__module__))
    return interpreter.InterpretedFunction(function)


@functools.cache
def _follow_aliases(module: ModuleType | None) -> None:
    """A module's `exp = tl.exp` has the compiler's function, and must change with the language."""
    for_interpreter, for_compiler = _languages()
    pairs = zip(for_compiler, for_interpreter, strict=True)
    changed = {id(old): new for (_, _, old), (_, _, new) in pairs if callable(old)}
    for name, value in list(vars(module).items()) if module else ():
        if id(value) in changed:
            for_interpreter.append((module, name, changed[id(value)]))
            for_compiler.append((module, name, value))
            _apply(for_interpreter[-1:])


@functools.cache
def _languages() -> tuple[list[_Change], list[_Change]]:
    """Returns the changes that fit Triton's language to the interpreter, and their inverses.

    Triton would work them out again at each call of a function, and older releases never undo them.
    """
    # The compiler binds parts of the language as it is imported, and must get the originals.
    importlib.import_module("triton.compiler.code_generator")
    owners = [tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.core.tensor_descriptor_base]
    owners += [libdevice, JITFunction]
    before = [dict(vars(owner)) for owner in owners]
    interpreter._patch_lang(SimpleNamespace(__globals__={"language": tl, "core": tl.core}))
    _mend_the_language()
    changed = [
        (owner, name, value, earlier.get(name, seams.ABSENT))
        for owner, earlier in zip(owners, before, strict=True)
        for name, value in vars(owner).items()
        if value is not earlier.get(name, seams.ABSENT)
    ]
    seams.replace("triton.language_patcher", lambda _: SimpleNamespace(restore=lambda: None))
    seams.patch("triton.options", functools.partial(dataclasses.replace, sanitize_overflow=False))
    seams.around("triton.arguments", _accepting_bools)
    return (
        [(owner, name, value) for owner, name, value, _ in changed],
        [(owner, name, earlier) for owner, name, _, earlier in changed],
    )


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


def _loop(*arguments: Any, **named: Any) -> Iterator[_Index]:
    return map(_Index, range(*loops.bounds_of(*arguments, **named)))
