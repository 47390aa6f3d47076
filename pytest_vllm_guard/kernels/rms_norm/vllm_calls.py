"""Runs an RMSNorm case through the functions that vLLM's layer calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from vllm import _custom_ops

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.rms_norm import EPSILON, RmsNormCase, oracles
from pytest_vllm_guard.kernels.tensors import draw, drawn_on, torch_type
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

# A block of 1,024 elements takes as long as so many multiplications of attention.
_COST_OF_A_BLOCK = 1e5


class Normalised(NamedTuple):
    output: torch.Tensor
    residual: torch.Tensor | None


def prepare(case: RmsNormCase, gpu: Gpu) -> RmsNormCall:
    if case.backend == "triton" and not seams.find("kernels.invariant_norm"):
        raise NotChecked("this vLLM has no batch-invariant kernels")
    return RmsNormCall(case, gpu)


class RmsNormCall(KernelCall[Normalised]):
    def __init__(self, case: RmsNormCase, gpu: Gpu) -> None:
        self._case, self._gpu = case, gpu
        self._dtype = torch_type(case.dtype, gpu)
        blocks = case.tokens * math.ceil(case.hidden_size / 1024)
        # The wheel has the CUDA kernels as machine code only.
        self.emulation_cost = blocks * _COST_OF_A_BLOCK if case.backend == "triton" else math.inf

    def run(self) -> Normalised:
        hidden, weight = self._input("hidden"), self._input("weight")
        if self._case.backend == "triton":
            normalise = seams.get("kernels.invariant_norm")
            return Normalised(normalise(hidden, weight, EPSILON), None)
        if self._case.residual:
            residual = self._input("residual")
            _custom_ops.fused_add_rms_norm(hidden, residual, weight, EPSILON)
            return Normalised(hidden, residual)
        output = torch.empty_like(hidden)
        if self._gpu.runs_kernels:
            output.fill_(math.nan)
        _custom_ops.rms_norm(output, hidden, weight, EPSILON)
        return Normalised(output, None)

    def audit_launches(self, log: DeviceLog) -> None:
        oracles.audit_launches(self._case, log)

    def compare(self, got: Normalised) -> float:
        hidden, worst = self._draw("hidden").float(), 0.0
        if got.residual is not None:
            hidden += self._draw("residual")
            worst = oracles.compare("residual", got.residual.cpu(), hidden)
        expected = oracles.normalise(hidden, self._draw("weight"))
        return max(worst, oracles.compare("output", got.output.cpu(), expected))

    def _input(self, name: str) -> torch.Tensor:
        return self._made(name, functools.partial(drawn_on, self._gpu))

    def _draw(self, name: str) -> torch.Tensor:
        return self._made(name, draw)

    def _made(self, name: str, make: Callable[..., torch.Tensor]) -> torch.Tensor:
        case = self._case
        rows, scale = ((), 1.0) if name == "weight" else ((case.tokens,), case.scale)
        return make(f"{case.id} {name}", *rows, case.hidden_size, dtype=self._dtype, scale=scale)
