"""Replaces each CUDA kernel of torch with its CPU kernel, run on the tensors' shadows.

The replacements are registered in the dispatcher, below autograd and every mode. So they hold in
all threads, under `inference_mode`, and inside custom operations, and fake tensors never meet them.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import execution
from pytest_vllm_guard.simulator.cuda.runtime import clear, gap
from pytest_vllm_guard.simulator.torch import generators
from pytest_vllm_guard.simulator.torch.shadows import CPU, shadow

# These allocate or describe memory through the CUDA runtime, and launch no kernel.
_NEED_NO_KERNEL = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_pin_memory",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
# These have one implementation for all devices, which reaches CUDA's kernels or cuDNN directly.
_CHOOSE_THEIR_OWN_KERNEL = (
    "aten::convolution",
    "aten::convolution_backward",
    "aten::copy_",
    "aten::scaled_dot_product_attention",
)
_ZEROS = ("0", "0.0", "False")  # and not -0.0

_library = torch.library.Library("aten", "IMPL")  # registrations last only as long as this object
before_each_operation: Callable[[str, tuple[Any, ...]], None] | None = None


def install(_torch: ModuleType) -> None:
    for name in {*names_on_cuda(), *_CHOOSE_THEIR_OWN_KERNEL}:
        if operation := operation_with_a_kernel(name):
            register(name, cpu_kernel(operation))


def names_on_cuda() -> list[str]:
    return list(torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"))


def register(name: str, kernel: Any, key: str = "CUDA", takes_keys: bool = False) -> None:
    """Library.impl would stop vLLM from replacing a kernel in turn, as it may on a GPU."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is being replaced
        _library.m.impl(name, key, kernel, takes_keys)


def operation_named(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def cpu_kernel(operation: Any) -> _CpuKernel:
    return _SPECIAL.get(operation.name().partition(".")[0], _CpuKernel)(operation)


def is_zeroing(packet: str, args: tuple[Any, ...]) -> bool:
    fills = packet == "fill_" and not torch.is_tensor(args[1])
    return packet == "zero_" or (fills and repr(args[1]) in _ZEROS)


def operation_with_a_kernel(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    if namespace != "aten" or rest.partition(".")[0] in _NEED_NO_KERNEL:
        return None
    operation = operation_named(name)
    return None if operation.is_view or torch.Tag.inplace_view in operation.tags else operation


def _says(seam_id: str, error: Exception) -> bool:
    return bool(seams.pattern(seam_id).search(str(error)))


class _CpuKernel:
    def __init__(self, operation: Any) -> None:
        self._operation = operation
        self.packet: str = operation.name().removeprefix("aten::").partition(".")[0]
        arguments = operation._schema.arguments
        self.tensor_places = [i for i, each in enumerate(arguments) if str(each.type) == "Tensor"]
        self._is_random = torch.Tag.nondeterministic_seeded in operation.tags

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # turns off modes such as set_default_device
            if before_each_operation:
                before_each_operation(self.packet, args)
            return self._run(args, kwargs)

    def compute(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], call: _Call | None = None
    ) -> Any:
        """Leaves the results on the CPU. A tensor that is written in place is written."""
        call = call or _Call()
        cpu_args = call.to_cpu(args)
        cpu_kwargs = {name: call.to_cpu(value) for name, value in kwargs.items()}
        if not self._is_random:
            return self._compute(cpu_args, cpu_kwargs)
        with generators.drawing_from([*args, *kwargs.values()]):
            return self._compute(cpu_args, cpu_kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = _Call()
        try:
            result = self.compute(args, kwargs, call)
        except RuntimeError as error:
            if _says("simulator.not_resizable", error) and self._make_room_for_outputs(kwargs):
                return self._run(args, kwargs)
            if _says("simulator.no_cpu_kernel", error) or _says("simulator.no_cpu_type", error):
                reason = str(error).partition(". ")[0]
                raise gap(
                    f"the simulated GPU cannot run torch's {self._operation.name()}: {reason}"
                ) from error
            raise
        return call.to_gpu(result)

    def _make_room_for_outputs(self, kwargs: dict[str, Any]) -> bool:
        """A shadow cannot grow, so an `out` that is too small gives up its memory."""
        outputs = [kwargs[each.name] for each in self._operation._schema.arguments if each.is_out]
        held = [each for each in outputs if each.is_cuda and each.untyped_storage().nbytes()]
        for each in held:
            each.set_()
        return bool(held)

    def _compute(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        # The dispatcher hands Python the 2 of `x % 2` as a number, which needs another overload.
        for place in self.tensor_places:
            if place < len(args) and not isinstance(args[place], torch.Tensor | None):
                return self._operation.overloadpacket(*args, **kwargs)
        return self._operation(*args, **kwargs)


class _Call:
    """Moves the arguments of one call to the CPU, and its results back."""

    def __init__(self) -> None:
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._device: torch.device | None = None

    def to_cpu(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            alias = shadow(value)
            self._originals[id(alias)] = alias, value
            if self._device is None and alias is not value:
                self._device = value.device
            return alias
        if isinstance(value, list | tuple):
            return [self.to_cpu(each) for each in value]
        if isinstance(value, torch.device):
            return CPU
        return None if generators.is_on_gpu(value) else value

    def to_gpu(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self.to_gpu, value))
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout != torch.strided or value.is_quantized:
            raise gap("the simulated GPU has no sparse or quantised tensors of torch")
        if id(value) not in self._originals:
            result = torch.empty_like(value, device=self._device or "cuda")
        elif (result := self._originals[id(value)][1]).shape == value.shape:
            return result
        else:  # the kernel has resized its `out`
            value = value.clone()
            result.resize_(value.shape)
        shadow(result).copy_(value)
        return result


class _Product(_CpuKernel):
    """Where no kernel will read a product, its shape is all that matters."""

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not execution.is_skipping():
            return super()._run(args, kwargs)
        shapes = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
        result = self._operation(*shapes[0], **shapes[1])
        return kwargs["out"] if "out" in kwargs else torch.empty_like(result, device=args[0].device)

    def _compute(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Only the CUDA kernel can widen its result."""
        if not isinstance(args[-1], torch.dtype):
            return super()._compute(args, kwargs)
        wide = (each.to(args[-1]) for each in args[:-1])
        return self._operation.overloadpacket(*wide, **kwargs)


class _Fill(_CpuKernel):
    """Zeroing through the runtime takes no time and no RAM, however large the workspace is."""

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        if not (is_zeroing(self.packet, args) and tensor.is_cuda and tensor.is_contiguous()):
            return super()._run(args, kwargs)
        clear(tensor.data_ptr(), tensor.nbytes)
        return tensor


class _Softmax(_CpuKernel):
    """Only the CUDA kernel can widen its input."""

    def _compute(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        tensor, axis, widens = args
        return self._operation(tensor.float() if widens else tensor, axis, False, **kwargs)


class _SoftmaxBackward(_CpuKernel):
    def _compute(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        gradient, output, axis, input_dtype = args
        return self._operation(gradient, output, axis, gradient.dtype, **kwargs).to(input_dtype)


_SPECIAL: dict[str, type[_CpuKernel]] = {
    **dict.fromkeys(("aten::addmm", "aten::bmm", "aten::mm"), _Product),
    "aten::_log_softmax_backward_data": _SoftmaxBackward,
    "aten::_softmax_backward_data": _SoftmaxBackward,
    "aten::_log_softmax": _Softmax,
    "aten::_softmax": _Softmax,
    "aten::fill_": _Fill,
    "aten::zero_": _Fill,
}
