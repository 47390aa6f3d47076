"""Computes the small results of torch's CUDA kernels, which are those that steer an engine."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

import torch

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.simulator.cuda import ledger, runtime
from pytest_vllm_guard.simulator.torch import aten, effort, launched, unknowns
from pytest_vllm_guard.simulator.torch.launched import tensors_in
from pytest_vllm_guard.simulator.torch.shadows import shadow

# These touch a few elements of their first argument, however large that is.
_SPARSE = {
    *("_index_put_impl_", "gather", "index", "index_copy_", "index_fill_", "index_select"),
    "scatter_",
}
_PRODUCTS = {"_scaled_mm", "_scaled_mm_v2", "addmm", "baddbmm", "bmm", "mm"}
# These pick one of a model's numbers. The first is as good a pick as any.
_PICKING = {"argmax", "argmin", "max", "min", "multinomial", "sort", "topk"}
_OVERWRITING = {"copy_", "fill_", "zero_"}


def install(_torch: ModuleType) -> None:
    launched.install(_Steered, _convolve)


class _Steered(launched.Launched):
    passes_over = ("_assert_async",)
    clears_allocations = True

    def note_read(self, tensors: list[torch.Tensor]) -> None:
        unknowns.note_read(tensors)

    def allocate(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        """The caching allocator hands back old bytes, which no kernel will overwrite here."""
        result = self.real(keys, *args, **kwargs)
        if effort.may_be_read(result) and (size := result.untyped_storage().nbytes()):
            runtime.clear(result.data_ptr(), size)
        return result

    def finish(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if runtime.library().guard_is_capturing():
            return
        written = [args[i] if i < len(args) else kwargs[name] for i, name in self.written]
        outputs = tensors_in(written or [result])
        is_sparse = self.packet in _SPARSE
        touched = [] if is_sparse and args[0] is outputs[0] else outputs
        is_zeroing = aten.is_zeroing(self.packet, args)
        is_computed = (
            not is_zeroing
            and all(map(effort.is_small, touched))
            and self.packet not in _PRODUCTS
            and all(map(effort.is_small, tensors_in([*args[is_sparse:], *kwargs.values()])))
            # Scattering into a large tensor of floats, as into a KV cache, would take RAM.
            and (touched or effort.holds_indices(args[0]) or effort.is_small(args[0]))
        )
        is_computed = is_computed and self._compute(outputs, args, kwargs)
        if not is_computed and (not written or is_zeroing or self.packet == "copy_"):
            for output in filter(effort.may_be_read, outputs):
                _zero(output)
        if self.packet not in _PRODUCTS and not effort.is_loading():  # a weight may be zero too
            self._follow_unknowns(args, outputs, bool(is_computed or is_zeroing))

    def _follow_unknowns(self, args: tuple[Any, ...], outputs: list[Any], is_known: bool) -> None:
        overwrites = self.packet in _OVERWRITING
        inputs = tensors_in(args[overwrites:])
        has_numbers = any(each.is_cuda and not effort.holds_indices(each) for each in inputs)
        # isinf() is a comparison with infinity. A model's numbers may well be finite.
        seeks_overflow = self.packet == "isnan" or (self.packet == "eq" and _is_inf(args[1]))
        if has_numbers and (self.packet in _PICKING or seeks_overflow):
            return
        origin = unknowns.origin_of(inputs)
        if not is_known and (not has_numbers or any(map(effort.holds_indices, outputs))):
            origin = origin or f"torch's {self.packet} of {outputs[0].numel():,} elements"
        if origin:
            unknowns.mark(outputs, origin)
        elif overwrites:
            unknowns.forget(outputs[0])

    def _compute(self, outputs: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        try:
            values = self.on_cpu.compute(args, kwargs)
        except (HarnessError, IndexError, RuntimeError, TypeError) as error:
            if any(map(effort.holds_indices, outputs)):
                reason = str(error).partition("\n")[0]
                runtime.gap(f"torch's {self.name} could not be computed on the CPU: {reason}")
            return False
        if not self.written:
            for output, value in zip(outputs, tensors_in([values]), strict=True):
                shadow(output).copy_(value)
        return True


def _convolve(image: Any, weight: Any, padding: Any, stride: Any, dilation: Any, *rest: Any) -> Any:
    ledger.note_listed("cuDNN", "convolution")
    described = (image.to("meta"), weight.to("meta"), None, stride, padding, dilation)
    shape = torch.convolution(*described, False, [0] * len(stride), rest[0]).shape
    return image.new_zeros(shape)


def _is_inf(value: Any) -> bool:
    return isinstance(value, float) and math.isinf(value)


def _zero(tensor: torch.Tensor) -> None:
    if not (tensor.is_cuda and (count := tensor.numel())):
        return
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.is_contiguous() or count == 1 + sum((size - 1) * step for size, step in steps):
        runtime.clear(tensor.data_ptr(), count * tensor.element_size())
    elif effort.is_small(tensor):
        shadow(tensor).zero_()
