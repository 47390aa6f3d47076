"""Charges torch's operations on the simulated GPU to the work budget, and marks its statistics."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.simulator import budget
from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.torch import aten, dependence, unmeasured

_WORK_OF_AN_ELEMENT = 50
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
# These read only as much of their first tensor as their indices say.
_SELECTIONS = ("index", "index_select", "gather", "_index_put_impl_")


def install(_torch: ModuleType) -> None:
    aten.before_each_operation = _charge
    if torch.version.cuda:
        seams.around("simulator.memory_statistics", _marking_statistics)
        seams.around("simulator.device_statistics", _marking_statistics)
    seams.around("simulator.elapsed_time", _marking_time)
    seams.around("simulator.uncaught_error", _excusing)


def _marking_time(call: Any, *arguments: Any, **options: Any) -> float:
    call(*arguments, **options)
    return unmeasured.no_time()


def _excusing(call: Any, kind: Any, error: BaseException, traceback: Any) -> None:
    """Tells `simulate`, or the test that started this process, if it dies of a gap of ours."""
    call(kind, error, traceback)
    if reason := dependence.reason_for(error):
        runtime.gap(reason)
    elif isinstance(error, NotChecked) and not budget.has_stopped():  # which has been told
        runtime.gap(str(error))


def _marking_statistics(call: Any, *arguments: Any, **options: Any) -> Any:
    """torch's caching allocator would count these, and it is off."""
    return unmeasured.marked(call(*arguments, **options), unmeasured.MEMORY)


def _charge(name: str, arguments: tuple[Any, ...]) -> None:
    __tracebackhide__ = True
    tensors = [each for each in arguments[name in _SELECTIONS :] if isinstance(each, torch.Tensor)]
    is_free = aten.is_zeroing(name, arguments)
    work = 0 if is_free else _WORK_OF_AN_ELEMENT * sum(each.numel() for each in tensors)
    if name in _PRODUCTS:
        work += tensors[-2].numel() * tensors[-1].shape[-1]
    budget.spend(work, f"torch's {name}")
