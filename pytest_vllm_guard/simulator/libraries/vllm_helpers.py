"""Does the work of a helper that vLLM's wheel has as machine code only, while kernels are executed.

vLLM's own launcher runs first. The substitute then gets the same arguments, by their names.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import execution, runtime
from pytest_vllm_guard.simulator.sources import has_source

Substitutes = Mapping[str, Callable[..., None]]
"""The keys are operations' names, such as `_C::silu_and_mul`."""

# Every call passes this key last, in any mode, before it reaches the operation's CUDA kernel.
_KEY = torch._C.DispatchKey.BackendSelect

_in_use: dict[str, Callable[..., None]] = {}


def replace(substitutes: Substitutes) -> None:
    if has_source():  # the helper itself can then be executed
        return
    for name in substitutes:
        _intercept(name)
    _in_use.update(substitutes)


@contextlib.contextmanager
def replacing(substitutes: Substitutes) -> Iterator[None]:
    """Outside of this, a test of such a helper itself is not checked. A real GPU needs none."""
    replace(substitutes if execution.is_executing() else {})
    try:
        yield
    finally:
        for name in substitutes:
            _in_use.pop(name, None)


@functools.cache
def _intercept(name: str) -> Any:
    """The dispatcher keeps the registration until vLLM defines the operation."""
    namespace, _, short_name = name.partition("::")

    def call(dispatch_keys: Any, *arguments: Any) -> None:
        operation = getattr(getattr(torch.ops, namespace), short_name).default
        is_replaced = name in _in_use and execution.is_executing() and arguments[0].is_cuda
        with execution.paused() if is_replaced else contextlib.nullcontext():
            operation.redispatch(dispatch_keys.remove(_KEY), *arguments)
        if is_replaced:
            _substitute(_in_use[name], operation._schema, arguments)

    library = torch.library.Library(namespace, "IMPL")
    library.impl(short_name, call, _KEY.name, with_keyset=True)
    return library


def _substitute(function: Callable[..., None], schema: Any, arguments: tuple[Any, ...]) -> None:
    """An argument that the substitute does not take must be one that asks for nothing."""
    seams.note_use("simulator.vllm_helpers")
    named = zip((each.name for each in schema.arguments), arguments, strict=False)
    given = {name: value for name, value in named if value is not None and value is not False}
    try:
        inspect.signature(function).bind(**given)
        function(**given)
    except (NotImplementedError, TypeError) as error:
        raise runtime.gap(f"we do not recognise the arguments of {schema}: {error}") from error
