"""Makes the work that the CPU does in a kernel's place a node of the graph that is captured."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.simulator.cuda import execution, runtime
from pytest_vllm_guard.simulator.torch.shadows import shadow

_nodes: list[tuple[str, Callable[..., object], list[Any]]] = []


def now_or_at_replay(name: str, work: Callable[..., object], *arguments: Any) -> None:
    """Calls `work` with a shadow for each tensor in the arguments, however deep it lies.

    A graph keeps addresses and not tensors, and so does a shadow. A GPU reports an error later,
    and not to the launcher, so one that `work` raises ends the kernel of this name.
    """
    native = runtime.library()
    with torch._C.DisableTorchFunction():
        if not (native.guard_is_capturing() and torch.cuda.is_current_stream_capturing()):
            _do(name, work, _on_the_cpu(arguments, None))
            return
        addresses: list[int] = []
        _nodes.append((name, work, _on_the_cpu(arguments, addresses)))
    used = (ctypes.c_void_p * len(addresses))(*addresses)
    native.guard_add_node(_replaying, len(_nodes) - 1, name.encode(), used, len(used))


def _on_the_cpu(value: Any, captured: list[int] | None) -> Any:
    if isinstance(value, torch.Tensor):
        if captured is None:
            return shadow(value)
        if not (value.is_cuda or value.is_pinned()):  # a launch takes such a number by its value
            return value.clone()
        captured += [value.data_ptr()] if value.numel() else []
        return shadow(value)
    if isinstance(value, list | tuple):
        return [_on_the_cpu(each, captured) for each in value]
    if isinstance(value, dict):
        return {name: _on_the_cpu(each, captured) for name, each in value.items()}
    return value


def _do(name: str, work: Callable[..., object], arguments: list[Any]) -> None:
    try:
        with torch.inference_mode():
            work(*arguments)
    except CheckFailed as fault:
        execution.stop("fault", name, fault.message)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        execution.stop("declined", name, f"the CPU could not do the work of {name} ({reason})")


def _replay(index: int) -> None:
    with torch._C.DisableTorchFunction():
        _do(*_nodes[index])


_replaying = ctypes.CFUNCTYPE(None, ctypes.c_int)(_replay)
