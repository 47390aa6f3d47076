"""Lets torch's own CUDA kernels check, allocate and launch, and then does their work.

Their temporaries therefore count, and their launches are audited. The copies that they ask for
are checked and not made.
"""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.torch import aten
from pytest_vllm_guard.simulator.torch.replay import await_current_stream
from pytest_vllm_guard.simulator.torch.shadows import CPU

_ALLOCATING = {"empty", "empty_strided"}
_LEFT_ALONE = {
    *("_reshape_alias", "resize_as_"),
    "pow.Tensor_Tensor_out",  # `2 ** x` passes it a number on the device, which Python cannot take
}
# The size of the result depends on what a kernel would have counted.
_COUNTING = {
    *("_unique", "_unique2", "bincount", "equal", "masked_select", "nonzero", "unique_dim"),
    *("unique_consecutive", "repeat_interleave.Tensor"),
}
_BACKEND_SELECT = torch._C.DispatchKey.BackendSelect


class _Thread(threading.local):
    is_inside = False
    """One of torch's kernels is running, and the operations that it calls are its own affair."""


_thread = _Thread()


def install(kind: type[Launched], convolve: Callable[..., Any]) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN has a CUDA runtime of its own inside
    aten.register("aten::cudnn_convolution", convolve)
    get_kernel = seams.find("simulator.real_kernel")
    for name in {*aten.names_on_cuda(), "aten::copy_"} - {"aten::cudnn_convolution"}:
        short = name.removeprefix("aten::")
        packet = short.partition(".")[0]
        allocates = packet in _ALLOCATING and kind.clears_allocations
        find = aten.operation_named if allocates else aten.operation_with_a_kernel
        if not (operation := find(name)) or {short, packet} & {*_LEFT_ALONE, *kind.passes_over}:
            continue
        if get_kernel or allocates:
            real = (
                get_kernel(operation, "CUDA").call_boxed if get_kernel else _allocating(operation)
            )
            aten.register(name, kind(operation, real).choose(), takes_keys=True)
        elif not torch._C._dispatch_has_kernel_for_dispatch_key(name, _BACKEND_SELECT):
            _stand_above(name, operation, kind)


def _stand_above(name: str, operation: Any, kind: type[Launched]) -> None:
    """An older torch cannot call a kernel that was replaced, so we stand one key above it."""

    def below(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return operation.redispatch(keys.remove(_BACKEND_SELECT), *args, **kwargs)

    launched = kind(operation, below)
    on_gpu = launched.choose()

    def on_any_device(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # torch.compile's fake tensors have the key of CUDA too, below that of Meta.
        if keys.remove(_BACKEND_SELECT).highestPriorityTypeId() == torch._C.DispatchKey.CUDA:
            return on_gpu(keys, *args, **kwargs)
        return below(keys, *launched.with_tensors(args), **kwargs)

    aten.register(name, on_any_device, _BACKEND_SELECT.name, takes_keys=True)


def _allocating(operation: Any) -> Callable[..., Any]:
    """No key is free above these operations, so we allocate as Inductor's code does."""
    empty_strided = seams.get("simulator.raw_allocation")

    def allocate(_keys: Any, *args: Any, **kwargs: Any) -> Any:
        like = operation(*args, **kwargs | {"device": torch.device("meta")})
        return empty_strided(tuple(like.shape), like.stride(), like.dtype)

    return allocate


class Launched(abc.ABC):
    """Takes the place of one operation's CUDA kernel."""

    passes_over: tuple[str, ...] = ()
    clears_allocations = False

    def __init__(self, operation: Any, real: Callable[..., Any]) -> None:
        self.real, self.on_cpu = real, aten.cpu_kernel(operation)
        self.name = operation.name().removeprefix("aten::")
        self.packet = self.on_cpu.packet
        arguments = enumerate(operation._schema.arguments)
        self.written = [
            (i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write
        ]
        self._native = runtime.library()

    def choose(self) -> Callable[..., Any]:
        if self.packet in _ALLOCATING:
            return self.allocate
        if self.packet == "_local_scalar_dense":
            return self._read
        return self._count if {self.name, self.packet} & _COUNTING else self._run

    @abc.abstractmethod
    def finish(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Does the work of the kernels that have just been launched or captured."""

    def note_read(self, tensors: list[torch.Tensor]) -> None:  # noqa: B027
        """The host is about to learn something of their values."""

    def allocate(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        return self.real(keys, *args, **kwargs)

    def _read(self, keys: Any, tensor: torch.Tensor) -> Any:
        self.note_read([tensor])
        return self.real(keys, tensor)

    def _count(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        self.note_read(tensors_in(args))
        if self._native.guard_is_capturing():  # it waits for the count, which CUDA refuses
            return self.real(keys, *args, **kwargs)
        await_current_stream()
        return self.on_cpu(*args, **kwargs)

    def _run(self, keys: Any, *given: Any, **kwargs: Any) -> Any:
        args = self.with_tensors(given)
        if _thread.is_inside:
            return self.real(keys, *args, **kwargs)
        _thread.is_inside = True
        self._native.guard_mute(True)
        try:
            result = self.real(keys, *args, **kwargs)
        finally:
            self._native.guard_mute(False)
            _thread.is_inside = False
        with torch._C.DisableTorchFunction():
            self.finish(result, given, kwargs)
        return result

    def with_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher hands Python the 2 of `x / 2` as a number, and will not take it back."""
        for place in self.on_cpu.tensor_places:
            if place < len(args) and isinstance(args[place], int | float | complex):
                args = (*args[:place], _as_tensor(args[place], args), *args[place + 1 :])
        return args


def _as_tensor(number: Any, args: tuple[Any, ...]) -> torch.Tensor:
    other = next((each for each in reversed(args) if isinstance(each, torch.Tensor)), None)
    exact = torch.tensor(number, dtype=torch.float64 if type(number) is float else None, device=CPU)
    if other is None or (other.is_floating_point() and other.dim()):
        return exact
    return exact.to(torch.result_type(other, number))


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
