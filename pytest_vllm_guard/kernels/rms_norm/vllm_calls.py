"""Runs an RMSNorm case through the functions that vLLM's layer calls."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from vllm import _custom_ops

from pytest_vllm_guard.core.errors import NotChecked
from pytest_vllm_guard.core.probing import find, require
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.rms_norm import oracles
from pytest_vllm_guard.kernels.rms_norm.case import EPSILON, RmsNormCase
from pytest_vllm_guard.kernels.seeds import seed_for
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

_BATCH_INVARIANT = (
    "vllm.model_executor.determinism.batch_invariant",
    "vllm.model_executor.layers.batch_invariant",
)
_DATA_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The interpreter takes as long for a block of 1,024 elements as the PTX executor for so many
# million multiplications.
_COST_OF_A_BLOCK = 4e6


class Normalised(NamedTuple):
    output: torch.Tensor
    residual: torch.Tensor | None


def prepare(case: RmsNormCase, gpu: Gpu) -> RmsNormCall:
    if case.dtype == "bf16" and not gpu.target.has_bf16:
        raise NotChecked("this GPU has no bf16")
    if case.backend == "triton" and not find("__name__", *_BATCH_INVARIANT):
        raise NotChecked("this vLLM has no batch-invariant kernels")
    return RmsNormCall(case, gpu)


class RmsNormCall:
    """Implements KernelCall."""

    has_plan = False

    def __init__(self, case: RmsNormCase, gpu: Gpu) -> None:
        self._case, self._gpu = case, gpu
        blocks = case.tokens * math.ceil(case.hidden_size / 1024)
        # The wheel has the CUDA kernels as machine code only.
        self.emulation_cost = blocks * _COST_OF_A_BLOCK if case.backend == "triton" else math.inf

    def audit_plan(self) -> None:
        """Its launcher divides the work by itself."""

    def run(self) -> Normalised:
        hidden, weight = self._input("hidden"), self._input("weight")
        if self._case.backend == "triton":
            normalise = require("rms_norm_batch_invariant", *_BATCH_INVARIANT)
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

    def _shape(self, name: str) -> tuple[int, ...]:
        case = self._case
        return (case.hidden_size,) if name == "weight" else (case.tokens, case.hidden_size)

    def _input(self, name: str) -> torch.Tensor:
        if self._gpu.runs_kernels:
            return self._draw(name).to(self._gpu.device)
        dtype = _DATA_TYPES[self._case.dtype]
        return torch.empty(self._shape(name), dtype=dtype, device=self._gpu.device)

    def _draw(self, name: str) -> torch.Tensor:
        """On the CPU, and anew each time, because a kernel may overwrite its input."""
        generator = torch.Generator().manual_seed(seed_for(f"{self._case.id} {name}"))
        drawn = torch.randn(self._shape(name), generator=generator)
        return (drawn * (1 if name == "weight" else self._case.scale)).to(
            _DATA_TYPES[self._case.dtype]
        )
