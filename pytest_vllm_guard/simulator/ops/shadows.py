"""Runs torch's own operations on "cuda" tensors on the CPU, over the stand-in's shadow memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from pytest_vllm_guard.simulator.cuda.runtime import clear, host_address

_aten = torch.ops.aten
_CPU = torch.device("cpu")

# These allocate or describe memory through the runtime, and launch no kernel.
_NEED_NO_KERNEL = {
    _aten._pin_memory,
    _aten._unsafe_view,
    _aten.empty,
    _aten.empty_like,
    _aten.empty_strided,
    _aten.is_pinned,
    _aten.new_empty,
    _aten.record_stream,
    _aten.resize_,
    _aten.set_,
}
# Through the runtime, zeroing a workspace takes no time and no RAM.
_ZEROED_FORMS = {
    _aten.zeros.default: _aten.empty.memory_format,
    _aten.zeros_like.default: _aten.empty_like.default,
    _aten.new_zeros.default: _aten.new_empty.default,
}


def shadow(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same bytes."""
    storage = tensor.untyped_storage()
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    if not storage.nbytes():
        return alias.new_empty(tensor.shape)
    host_storage = torch._C._construct_storage_from_data_pointer(
        host_address(storage.data_ptr()), _CPU, storage.nbytes()
    )
    return alias.set_(host_storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextlib.contextmanager
def shadows(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Meanwhile torch runs at its own speed, and must be given no "cuda" tensor."""
    with _disable_current_modes():
        yield [shadow(tensor) if tensor.is_cuda else tensor for tensor in tensors]


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """A NumPy view of an integer tensor, valid while that lives."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(host_address(storage.data_ptr()))
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(
        tensor.shape, dtype, memory, tensor.storage_offset() * dtype.itemsize, strides
    )


class EagerMode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Dynamo is off, and torch's guard against it slows every operation."""
        return False


class _RunOnCpu(EagerMode):
    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if allocate := _ZEROED_FORMS.get(operation):
            tensor = allocate(*args, **kwargs)
            if not tensor.is_cuda:
                return tensor.zero_()
            clear(tensor.data_ptr(), tensor.untyped_storage().nbytes())
            return tensor
        if not _needs_a_kernel(operation):
            return operation(*args, **kwargs)
        aliases: list[tuple[torch.Tensor, torch.Tensor]] = []

        def to_host(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.is_cuda:
                aliases.append((shadow(value), value))
                return aliases[-1][0]
            if isinstance(value, list | tuple):
                return [to_host(element) for element in value]
            return value

        host_args = to_host(args)
        host_kwargs = {name: to_host(value) for name, value in kwargs.items()}
        device = kwargs.get("device")
        onto_device = bool(aliases) if device is None else torch.device(device).type == "cuda"
        if not aliases and not onto_device:
            return operation(*args, **kwargs)
        if device is not None and onto_device:
            host_kwargs["device"] = _CPU

        def from_host(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            for alias, original in aliases:
                if value is alias:
                    return original
            if not onto_device or any(value is argument for argument in args):
                return value
            result = torch.empty_like(value, device="cuda")
            shadow(result).copy_(value)
            return result

        result = operation(*host_args, **host_kwargs)
        return (
            tree_map(from_host, result) if isinstance(result, list | tuple) else from_host(result)
        )


@functools.cache
def _needs_a_kernel(operation: Any) -> bool:
    return (
        operation.namespace == "aten"
        and operation.overloadpacket not in _NEED_NO_KERNEL
        and not operation.is_view
        and torch.Tag.inplace_view not in operation.tags
    )


@functools.cache
def install() -> TorchDispatchMode:
    """Applies to this thread from now on. The cache keeps the mode alive, as torch requires."""
    return _RunOnCpu().__enter__()
