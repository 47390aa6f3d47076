"""Computes every result of torch's CUDA kernels on the CPU, once they have been launched."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.simulator.cuda import execution, runtime, streams
from pytest_vllm_guard.simulator.torch import aten, launched
from pytest_vllm_guard.simulator.torch.launched import tensors_in
from pytest_vllm_guard.simulator.torch.replay import Shared, await_current_stream, in_stream
from pytest_vllm_guard.simulator.torch.shadows import widened

_LARGE = 1 << 20
_PRODUCTS = {"addmm", "addmv", "baddbmm", "bmm", "mm", "mv"}


def install(_torch: ModuleType) -> None:
    launched.install(_Computed, _convolve)


class _Computed(launched.Launched):
    def __init__(self, operation: Any, real: Callable[..., Any]) -> None:
        super().__init__(operation, real)
        self._label = f"torch's {self.name}"
        self._compute = _SPECIAL.get(self.packet, self.on_cpu.compute)
        if self.packet in _PRODUCTS:
            self._compute = self._multiply

    def finish(self, result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if aten.is_zeroing(self.packet, args) and _is_large(args[0]):
            in_stream(self._label, runtime.clear, args[0].data_ptr(), args[0].nbytes)
            return
        new = [] if self.written else tensors_in([result])
        work = self._try_the_work if execution.is_paused() else self._work
        must_wait = False
        if streams.work_is_late() and not runtime.library().guard_is_capturing():
            args, must_wait = self._sharing_with_the_host(args, kwargs)
        in_stream(self._label, work, new, args, kwargs)
        if must_wait:
            await_current_stream()

    def _sharing_with_the_host(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], bool]:
        """Only a plain copy uses the host's memory after its call. Also says if the call waits."""
        used = tensors_in(args[place] for place, _ in self.written if place < len(args))
        is_direct = self.packet == "copy_" and _is_direct(*args, **kwargs)
        shared = {id(each) for each in (args[:2] if is_direct else used) if each.is_cpu}
        if shared:
            args = tree_map_only(torch.Tensor, lambda e: Shared(e) if id(e) in shared else e, args)
        return args, bool(shared) and not is_direct

    def _try_the_work(self, *arguments: Any) -> None:
        """Within a contract's launcher, an index may come from a kernel that was passed over."""
        with contextlib.suppress(CheckFailed, RuntimeError):
            self._work(*arguments)

    def _work(self, new: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            values = self._compute(args, kwargs)
        except (IndexError, RuntimeError) as error:
            if seams.pattern("simulator.stray_index").search(str(error)):
                raise CheckFailed(
                    "kernel", f"a device-side assertion: {error}", "assertion"
                ) from error
            raise
        for output, value in zip(new, tensors_in([values]), strict=False):
            output.copy_(value)
        if self.packet.removesuffix("_") in (*_PRODUCTS, "_scaled_mm"):
            _clear_the_sign_of_nans(new[0] if new else kwargs.get("out", args[0]))

    def _multiply(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Most CPUs have no fast product of 16-bit floats."""
        scales = {name: kwargs[name] for name in ("alpha", "beta") if name in kwargs}
        wide = map(widened, tensors_in(args))
        return _into(kwargs, getattr(torch, self.packet)(*wide, **scales))


def _convolve(image: Any, weight: Any, padding: Any, stride: Any, dilation: Any, *rest: Any) -> Any:
    layout = (None, stride, padding, dilation, False, [0] * len(stride), rest[0])

    def work(result: Any, image: Any, weight: Any) -> None:
        result.copy_(torch.convolution(image.float(), weight.float(), *layout))

    result = image.new_empty(torch.convolution(image.to("meta"), weight.to("meta"), *layout).shape)
    in_stream("cuDNN's convolution", work, result, image, weight)
    return result


def _clear_the_sign_of_nans(product: torch.Tensor) -> None:
    """A GPU's arithmetic gives only positive ones. Routers sort scores by their bits, and a graph's
    padding often has NaN for its scores."""
    if product.itemsize > 1 and product.sum().isnan():
        product.masked_fill_(product.isnan(), math.nan)


def _is_direct(to: torch.Tensor, source: Any, non_blocking: bool = False) -> bool:
    """Any other copy to or from the host goes through pageable memory, or waits."""
    if not (non_blocking and torch.is_tensor(source) and to.is_cpu != source.is_cpu):
        return False
    host = to if to.is_cpu else source
    return bool(host.is_pinned() and host.is_contiguous() and host.numel() == to.numel())


def _is_large(tensor: torch.Tensor) -> bool:
    """The runtime zeroes such a workspace with no time and no RAM."""
    return bool(tensor.is_cuda and tensor.nbytes > _LARGE and tensor.is_contiguous())


def _into(kwargs: dict[str, Any], value: torch.Tensor) -> torch.Tensor:
    return kwargs["out"].copy_(value) if "out" in kwargs else value


def _scaled_product(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    a, b, a_scales, b_scales, bias = (*args, None)[:5]
    if a_scales.shape[1:] not in ((), (1,)) or a_scales.dtype != torch.float32:
        raise NotImplementedError("its scales are for blocks")
    product = widened(a) @ widened(b) * a_scales * b_scales
    return _into(kwargs, product if bias is None else product + bias)


def _assert(args: tuple[Any, ...], _kwargs: dict[str, Any]) -> None:
    if not args[0].item():
        raise CheckFailed(
            "kernel", " ".join(["a device-side assertion failed", *args[1:]]), "assertion"
        )


_SPECIAL: dict[str, Callable[[tuple[Any, ...], dict[str, Any]], Any]] = {
    "_assert_async": _assert,
    "_scaled_mm": _scaled_product,
}
