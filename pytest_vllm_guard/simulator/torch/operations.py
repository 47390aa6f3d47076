"""Lets torch's own CUDA kernels check, allocate and launch, and then computes the small results.

Their temporaries therefore count, and their launches are audited. The copies that they ask for
are checked and not made.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.simulator.cuda import ledger, runtime
from pytest_vllm_guard.simulator.policy import policy
from pytest_vllm_guard.simulator.torch import aten, effort, unknowns
from pytest_vllm_guard.simulator.torch.shadows import CPU, shadow

_ALLOCATING = {"empty", "empty_strided"}
_LEFT_ALONE = {
    *("_assert_async", "_reshape_alias", "resize_as_"),
    "pow.Tensor_Tensor_out",  # `2 ** x` passes it a number on the device, which Python cannot take
}
# The size of the result depends on what a kernel would have counted.
_COUNTING = {
    *("_unique", "_unique2", "bincount", "equal", "masked_select", "nonzero", "unique_dim"),
    *("unique_consecutive", "repeat_interleave.Tensor"),
}
# These touch a few elements of their first argument, however large that is.
_SPARSE = {
    *("_index_put_impl_", "gather", "index", "index_copy_", "index_fill_", "index_select"),
    "scatter_",
}
_PRODUCTS = {"_scaled_mm", "_scaled_mm_v2", "addmm", "baddbmm", "bmm", "mm"}
# These pick one of a model's numbers. The first is as good a pick as any.
_PICKING = {"argmax", "argmin", "max", "min", "multinomial", "sort", "topk"}
_OVERWRITING = {"copy_", "fill_", "zero_"}
_BACKEND_SELECT = torch._C.DispatchKey.BackendSelect


class _Thread(threading.local):
    is_inside = False
    """One of torch's kernels is running, and the operations that it calls are its own affair."""


_thread = _Thread()


def install(_torch: ModuleType) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN has a CUDA runtime of its own inside
    aten.register("aten::cudnn_convolution", _convolve)
    get_kernel = seams.find("simulator.real_kernel")
    for name in {*aten.names_on_cuda(), "aten::copy_"} - {"aten::cudnn_convolution"}:
        short = name.removeprefix("aten::")
        packet = short.partition(".")[0]
        find = aten.operation_named if packet in _ALLOCATING else aten.operation_with_a_kernel
        if not (operation := find(name)) or {short, packet} & _LEFT_ALONE:
            continue
        if get_kernel or packet in _ALLOCATING:
            real = (
                get_kernel(operation, "CUDA").call_boxed if get_kernel else _allocating(operation)
            )
            aten.register(name, _Rehearsed(operation, real).choose(), takes_keys=True)
        elif not torch._C._dispatch_has_kernel_for_dispatch_key(name, _BACKEND_SELECT):
            _stand_above(name, operation)


def _stand_above(name: str, operation: Any) -> None:
    """An older torch cannot call a kernel that was replaced, so we stand one key above it."""

    def below(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return operation.redispatch(keys.remove(_BACKEND_SELECT), *args, **kwargs)

    rehearsed = _Rehearsed(operation, below)
    on_gpu = rehearsed.choose()

    def on_any_device(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # torch.compile's fake tensors have the key of CUDA too, below that of Meta.
        if keys.remove(_BACKEND_SELECT).highestPriorityTypeId() == torch._C.DispatchKey.CUDA:
            return on_gpu(keys, *args, **kwargs)
        return below(keys, *rehearsed.with_tensors(args), **kwargs)

    aten.register(name, on_any_device, _BACKEND_SELECT.name, takes_keys=True)


def _allocating(operation: Any) -> Callable[..., Any]:
    """No key is free above these operations, so we allocate as Inductor's code does."""
    empty_strided = seams.get("simulator.raw_allocation")

    def allocate(_keys: Any, *args: Any, **kwargs: Any) -> Any:
        like = operation(*args, **kwargs | {"device": torch.device("meta")})
        return empty_strided(tuple(like.shape), like.stride(), like.dtype)

    return allocate


class _Rehearsed:
    def __init__(self, operation: Any, real: Callable[..., Any]) -> None:
        self._real, self._on_cpu = real, aten.cpu_kernel(operation)
        self._name = operation.name().removeprefix("aten::")
        self._packet = self._on_cpu.packet
        arguments = enumerate(operation._schema.arguments)
        self._written = [
            (i, each.name) for i, each in arguments if each.alias_info and each.alias_info.is_write
        ]
        self._native = runtime.library()

    def choose(self) -> Callable[..., Any]:
        if self._packet in _ALLOCATING:
            return self._allocate
        if self._packet == "_local_scalar_dense":
            return self._read
        return self._count if {self._name, self._packet} & _COUNTING else self._run

    def _allocate(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        """The caching allocator hands back old bytes, which no kernel will overwrite here."""
        result = self._real(keys, *args, **kwargs)
        if effort.may_be_read(result) and (size := result.untyped_storage().nbytes()):
            runtime.clear(result.data_ptr(), size)
        return result

    def _read(self, keys: Any, tensor: torch.Tensor) -> Any:
        unknowns.note_read([tensor])
        return self._real(keys, tensor)

    def _count(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        unknowns.note_read(_tensors(args))
        if self._native.guard_is_capturing():  # it waits for the count, which CUDA refuses
            return self._real(keys, *args, **kwargs)
        return self._on_cpu(*args, **kwargs)

    def _run(self, keys: Any, *given: Any, **kwargs: Any) -> Any:
        args = self.with_tensors(given)
        if _thread.is_inside:
            return self._real(keys, *args, **kwargs)
        _thread.is_inside = True
        self._native.guard_mute(True)
        try:
            result = self._real(keys, *args, **kwargs)
        finally:
            self._native.guard_mute(False)
            _thread.is_inside = False
        if not self._native.guard_is_capturing():
            with torch._C.DisableTorchFunction():
                self._fill_in(result, given, kwargs)
        return result

    def with_tensors(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher hands Python the 2 of `x / 2` as a number, and will not take it back."""
        for place in self._on_cpu.tensor_places:
            if place < len(args) and isinstance(args[place], int | float | complex):
                args = (*args[:place], _as_tensor(args[place], args), *args[place + 1 :])
        return args

    def _fill_in(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        written = [args[i] if i < len(args) else kwargs[name] for i, name in self._written]
        outputs = _tensors(written or [result])
        is_sparse = self._packet in _SPARSE
        touched = [] if is_sparse and args[0] is outputs[0] else outputs
        is_zeroing = aten.is_zeroing(self._packet, args)
        is_computed = (
            not is_zeroing
            and all(map(effort.is_small, touched))
            and (self._packet not in _PRODUCTS or policy().compute == "all")
            and all(map(effort.is_small, _tensors([*args[is_sparse:], *kwargs.values()])))
            # Scattering into a large tensor of floats, as into a KV cache, would take RAM.
            and (touched or effort.holds_indices(args[0]) or effort.is_small(args[0]))
        )
        is_computed = is_computed and self._compute(outputs, args, kwargs)
        if not is_computed and (not written or is_zeroing or self._packet == "copy_"):
            for output in filter(effort.may_be_read, outputs):
                _zero(output)
        if self._packet not in _PRODUCTS and not effort.is_loading():  # a weight may be zero too
            self._follow_unknowns(args, outputs, bool(is_computed or is_zeroing))

    def _follow_unknowns(self, args: tuple[Any, ...], outputs: list[Any], is_known: bool) -> None:
        overwrites = self._packet in _OVERWRITING
        inputs = _tensors(args[overwrites:])
        has_numbers = any(each.is_cuda and not effort.holds_indices(each) for each in inputs)
        # isinf() is a comparison with infinity. A model's numbers may well be finite.
        seeks_overflow = self._packet == "isnan" or (self._packet == "eq" and _is_inf(args[1]))
        if has_numbers and (self._packet in _PICKING or seeks_overflow):
            return
        origin = unknowns.origin_of(inputs)
        if not is_known and (not has_numbers or any(map(effort.holds_indices, outputs))):
            origin = origin or f"torch's {self._packet} of {outputs[0].numel():,} elements"
        if origin:
            unknowns.mark(outputs, origin)
        elif overwrites:
            unknowns.forget(outputs[0])

    def _compute(self, outputs: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            values = self._on_cpu.compute(args, kwargs)
        except (HarnessError, IndexError, RuntimeError, TypeError) as error:
            if any(map(effort.holds_indices, outputs)):
                reason = str(error).partition("\n")[0]
                runtime.gap(f"torch's {self._name} could not be computed on the CPU: {reason}")
            return False
        if not self._written:
            for output, value in zip(outputs, _tensors([values]), strict=True):
                shadow(output).copy_(value)
        return True


def _convolve(image: Any, weight: Any, padding: Any, stride: Any, dilation: Any, *rest: Any) -> Any:
    ledger.note_listed("cuDNN", "convolution")
    described = (image.to("meta"), weight.to("meta"), None, stride, padding, dilation)
    shape = torch.convolution(*described, False, [0] * len(stride), rest[0]).shape
    return image.new_zeros(shape)


def _is_inf(value: Any) -> bool:
    return isinstance(value, float) and math.isinf(value)


def _as_tensor(number: Any, args: tuple[Any, ...]) -> torch.Tensor:
    other = next((each for each in reversed(args) if isinstance(each, torch.Tensor)), None)
    exact = torch.tensor(number, dtype=torch.float64 if type(number) is float else None, device=CPU)
    if other is None or (other.is_floating_point() and other.dim()):
        return exact
    return exact.to(torch.result_type(other, number))


def _zero(tensor: torch.Tensor) -> None:
    if not (tensor.is_cuda and (count := tensor.numel())):
        return
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.is_contiguous() or count == 1 + sum((size - 1) * step for size, step in steps):
        runtime.clear(tensor.data_ptr(), count * tensor.element_size())
    elif effort.is_small(tensor):
        shadow(tensor).zero_()


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found
