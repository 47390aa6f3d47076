"""Gives the work that the CPU does in a kernel's place to the current stream, or to its graph."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.simulator.cuda import execution, runtime, streams
from pytest_vllm_guard.simulator.torch.shadows import over_the_same_bytes, shadow

_nodes: list[tuple[str, Callable[..., object], list[Any]]] = []


def in_stream(name: str, work: Callable[..., object], *arguments: Any) -> None:
    """Calls `work` with a shadow for each tensor in the arguments, however deep it lies.

    A graph keeps addresses and not tensors, and so does a shadow. A GPU reports an error later,
    and not to the launcher, so one that `work` raises ends the kernel of this name.
    """
    native = runtime.library()
    with torch._C.DisableTorchFunction():
        if not (native.guard_is_capturing() and torch.cuda.is_current_stream_capturing()):
            when_reached(name, work, *arguments)
            return
        addresses: list[int] = []
        _nodes.append((name, work, _mapped(arguments, functools.partial(_captured, addresses))))
    used = (ctypes.c_void_p * len(addresses))(*addresses)
    native.guard_add_node(_replaying, len(_nodes) - 1, name.encode(), used, len(used))


def when_reached(name: str, work: Callable[..., object], *arguments: Any) -> None:
    """Does the same, and never joins a graph."""
    if streams.work_is_late():
        later = functools.partial(_do, name, work, _mapped(arguments, _enqueued))
        streams.enqueue(_current_stream(), later)
    else:
        _do(name, work, _mapped(arguments, shadow))


def await_current_stream() -> None:
    if streams.work_is_late():
        streams.await_stream(_current_stream())


class Shared:
    """Marks a tensor of the host that the work itself reads or writes, whenever it is done."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = over_the_same_bytes(tensor, tensor.untyped_storage().data_ptr())


def _current_stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream)


def _captured(addresses: list[int], tensor: torch.Tensor) -> torch.Tensor:
    if not (tensor.is_cuda or tensor.is_pinned()):  # a launch takes such a number by its value
        return tensor.clone()
    addresses += [tensor.data_ptr()] if tensor.numel() else []
    return shadow(tensor)


def _enqueued(tensor: torch.Tensor) -> torch.Tensor:
    return shadow(tensor) if tensor.is_cuda else tensor.clone()


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        return [_mapped(each, change) for each in value]
    if isinstance(value, dict):
        return {name: _mapped(each, change) for name, each in value.items()}
    return value.tensor if isinstance(value, Shared) else value


def _do(name: str, work: Callable[..., object], arguments: list[Any]) -> None:
    try:
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            work(*arguments)
    except CheckFailed as fault:
        execution.stop("fault", name, fault.message)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        execution.stop("declined", name, f"the CPU could not do the work of {name} ({reason})")


_replaying = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda index: _do(*_nodes[index]))
