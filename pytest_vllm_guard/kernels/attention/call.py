"""Holds an attention case that a library has planned. Both adapters return a PlannedCall."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pytest_vllm_guard.kernels.attention import reference
from pytest_vllm_guard.kernels.attention.inputs import Inputs
from pytest_vllm_guard.kernels.attention.launch_audit import audit_launches, is_cascade
from pytest_vllm_guard.kernels.attention.plan_audit import audit_plan
from pytest_vllm_guard.kernels.attention.plans import NoSchedule, Plan
from pytest_vllm_guard.kernels.comparison import tolerance
from pytest_vllm_guard.simulator.cuda.log import DeviceLog


class Attended(NamedTuple):
    output: torch.Tensor
    log2_sums: torch.Tensor | None = None
    """This is each row's log-sum-exp in base 2, as [token, head], if the API gives it."""


@dataclass(frozen=True)
class PlannedCall:
    """Implements KernelCall."""

    inputs: Inputs
    plans: Sequence[Plan]
    """The plans are in the order in which their kernels are launched."""
    run: Callable[[], Attended]
    multiplies_in_fp8: bool = False
    slowness: float = 1
    """Emulating its kernels takes this many times as long as the PTX executor would take."""
    has_contracts: bool = False

    @property
    def emulation_cost(self) -> float:
        is_machine_code = any(each.is_prebuilt for each in self.plans)
        return (
            math.inf
            if is_machine_code and not self.has_contracts
            else self.inputs.case.work * self.slowness
        )

    @property
    def has_plan(self) -> bool:
        return any(each.given or not isinstance(each.schedule, NoSchedule) for each in self.plans)

    def audit_plan(self) -> None:
        if is_cascade(self.inputs.case, self.plans):
            self.inputs.gpu.checks.add("cascade")
        for each in self.plans:
            audit_plan(self.inputs.case, each)

    def audit_launches(self, log: DeviceLog) -> None:
        audit_launches(self.inputs.case, self.plans, log)

    def compare(self, attended: Attended) -> float:
        __tracebackhide__ = True
        inputs = self.inputs
        allowed = tolerance(inputs.output_dtype, self.multiplies_in_fp8)
        given = [tensor for tensor in attended if tensor is not None]
        tensors = (inputs.query, inputs.keys, inputs.values, *given)
        query, keys, values, output, *sums = map(inputs.gpu.direct, tensors)
        return reference.compare(inputs.case, query, keys, values, output, allowed, *sums)
