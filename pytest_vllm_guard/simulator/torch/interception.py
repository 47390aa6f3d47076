"""Stands between an operation of another library and its CUDA kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

Arguments = dict[str, Any]

# Every call passes this key last, in any mode, before it reaches the operation's CUDA kernel.
_KEY = torch._C.DispatchKey.BackendSelect

_libraries: list[Any] = []  # a registration lasts only as long as its library


def intercept(name: str, on_gpu: Callable[[Callable[[], Any], Arguments, Arguments], Any]) -> None:
    """`on_gpu` gets the real launch, the given arguments and the defaults, each by its name.

    The dispatcher keeps the registration until the library defines the operation.
    """

    def call(keys: Any, /, *given: Any, **named: Any) -> Any:
        operation, defaults = _operation_named(name)
        below = keys.remove(_KEY)
        launch = functools.partial(operation.redispatch, below, *given, **named)
        if below.highestPriorityTypeId() != torch._C.DispatchKey.CUDA:
            return launch()
        result = on_gpu(launch, dict(zip(defaults, given, strict=False)) | named, defaults)
        if isinstance(result, list):  # Python may not hand back a tensor that is undefined
            return [torch.empty(0) if each is None else each for each in result]
        return result

    namespace, _, short_name = name.partition("::")
    _libraries.append(library := torch.library.Library(namespace, "IMPL"))
    library.impl(short_name, call, _KEY.name, with_keyset=True)


@functools.cache
def _operation_named(name: str) -> tuple[Any, Arguments]:
    name, _, overload = name.partition(".")
    operation = functools.reduce(getattr, [*name.split("::"), overload or "default"], torch.ops)
    return operation, {each.name: each.default_value for each in operation._schema.arguments}
