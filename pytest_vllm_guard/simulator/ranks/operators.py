"""Stands between each call of a group of torch.distributed and that group's backend."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pytest_vllm_guard import seams

Handler = Callable[[str, Any, dict[str, Any], Callable[[], Any]], Any]

_library = torch.library.Library("c10d", "IMPL")


def intercept(handle: Handler) -> None:
    """`handle` gets the operator's name, the group, the arguments by name, and the real call."""
    operators = seams.get("ranks.operators")
    for space, _, name in (each.partition("::") for each in seams.get("ranks.operator_names")()):
        if space == "c10d":
            operator = getattr(operators, name).default
            if "process_group" in (parameters := [a.name for a in operator._schema.arguments]):
                call = functools.partial(_calling, handle, name, operator, parameters)
                _library.impl(name, call, "BackendSelect", with_keyset=True)


def _calling(
    handle: Handler, name: str, operator: Any, parameters: list[str], keys: Any, *given: Any
) -> Any:
    arguments = dict(zip(parameters, given, strict=False))
    below = keys.remove(torch.DispatchKey.BackendSelect)
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    return handle(name, group, arguments, lambda: operator.redispatch(below, *given))
