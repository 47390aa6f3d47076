"""Charges torch's operations on the simulated GPU to the work budget."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from pytest_vllm_guard.simulator.commands import budget
from pytest_vllm_guard.simulator.ops import aten

_WORK_OF_AN_ELEMENT = 10
_PRODUCTS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm")
# These read only as much of their first tensor as their indices say.
_SELECTIONS = ("aten::index", "aten::index_select", "aten::gather", "aten::_index_put_impl_")


def install(_torch: ModuleType) -> None:
    aten.before_each_operation = _charge


def _charge(operation: str, arguments: tuple[Any, ...]) -> None:
    __tracebackhide__ = True
    name = operation.partition(".")[0]
    tensors = [each for each in arguments[name in _SELECTIONS :] if isinstance(each, torch.Tensor)]
    is_free = name == "aten::zero_" or (name == "aten::fill_" and aten.is_zero(arguments[1]))
    work = 0 if is_free else _WORK_OF_AN_ELEMENT * sum(each.numel() for each in tensors)
    if name in _PRODUCTS:
        work += tensors[-2].numel() * tensors[-1].shape[-1]
    budget.spend(work, f"torch's {name.removeprefix('aten::')}")
