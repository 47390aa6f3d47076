"""Charges torch's operations on the simulated GPU to the work budget, and marks its statistics."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torch
import wrapt

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.simulator import budget
from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.torch import aten, dependence, unmeasured

_WORK_OF_AN_ELEMENT = 50
_MEMORY_STATISTICS = ("_cuda_memoryStats", "_accelerator_getDeviceStats")
_PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm")
# These read only as much of their first tensor as their indices say.
_SELECTIONS = ("aten::index", "aten::index_select", "aten::gather", "aten::_index_put_impl_")


def install(_torch: ModuleType) -> None:
    aten.before_each_operation = _charge
    for name in filter(vars(torch._C).__contains__, _MEMORY_STATISTICS):
        wrapt.wrap_function_wrapper(torch._C, name, _marking_statistics)
    wrapt.wrap_function_wrapper(torch.cuda.Event, "elapsed_time", _marking_time)
    wrapt.wrap_function_wrapper(sys, "excepthook", _excusing)


def _marking_time(call: Any, _: Any, arguments: Any, options: Any) -> float:
    call(*arguments, **options)
    return unmeasured.no_time()


def _excusing(call: Any, _: Any, arguments: Any, options: Any) -> None:
    """Tells `simulate`, or the test that started this process, if it dies of a gap of ours."""
    call(*arguments, **options)
    error = arguments[1]
    if reason := dependence.reason_for(error):
        runtime.gap(reason)
    elif isinstance(error, NotChecked) and not budget.has_stopped():  # which has been told
        runtime.gap(str(error))


def _marking_statistics(call: Any, _: Any, arguments: Any, options: Any) -> Any:
    """torch's caching allocator would count these, and it is off."""
    return unmeasured.marked(call(*arguments, **options), unmeasured.MEMORY)


def _charge(operation: str, arguments: tuple[Any, ...]) -> None:
    __tracebackhide__ = True
    name = operation.partition(".")[0]
    tensors = [each for each in arguments[name in _SELECTIONS :] if isinstance(each, torch.Tensor)]
    is_free = name == "aten::zero_" or (name == "aten::fill_" and aten.is_zero(arguments[1]))
    work = 0 if is_free else _WORK_OF_AN_ELEMENT * sum(each.numel() for each in tensors)
    if name in _PRODUCTS:
        work += tensors[-2].numel() * tensors[-1].shape[-1]
    budget.spend(work, f"torch's {name.removeprefix('aten::')}")
