"""Runs an RMSNorm case through vLLM's layer, or through one of its Triton kernels."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.config import set_current_vllm_config

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes import model_configs
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.rms_norm import EPSILON, RmsNormCase, oracles
from pytest_vllm_guard.kernels.tensors import draw, drawn_on, torch_type
from pytest_vllm_guard.kernels.vllm_server import engine_config
from pytest_vllm_guard.simulator.cuda.log import DeviceLog
from pytest_vllm_guard.simulator.sources import has_source

# A block of 1,024 elements takes as long as so many multiplications of attention.
_COST_OF_A_BLOCK = 1e5


class Normalised(NamedTuple):
    output: torch.Tensor
    residual: torch.Tensor | None


def prepare(case: RmsNormCase, gpu: Gpu) -> RmsNormCall:
    if case.backend == "triton" and not seams.find("kernels.invariant_norm"):
        raise NotChecked("this vLLM has no batch-invariant kernels")
    if case.backend == "beam" and not seams.find("kernels.convolving_norm"):
        raise NotChecked("this vLLM has no Beam model")
    return RmsNormCall(case, gpu)


class RmsNormCall(KernelCall[Normalised]):
    def __init__(self, case: RmsNormCase, gpu: Gpu) -> None:
        self._case, self._gpu = case, gpu
        self._dtype = torch_type(case.dtype, gpu)
        blocks = case.tokens * math.ceil(case.hidden_size / 1024)
        # The wheel has the CUDA kernels as machine code only.
        can_run = case.backend != "cuda" or has_source()
        self.emulation_cost = blocks * _COST_OF_A_BLOCK if can_run else math.inf

    def run(self) -> Normalised:
        hidden, weight = self._input("hidden"), self._input("weight")
        if self._case.backend == "triton":
            normalise = seams.get("kernels.invariant_norm")
            return Normalised(normalise(hidden, weight, EPSILON), None)
        if self._case.backend == "beam":
            return _after_an_identity(hidden, self._input("residual"), weight)
        config = _config(self._case.backend, self._dtype)
        with set_current_vllm_config(config), _its_kernels(config), self._gpu.sparing():
            layer = seams.get("kernels.norm")(self._case.hidden_size, EPSILON)
            layer.weight = torch.nn.Parameter(weight, requires_grad=False)
            if self._case.residual:
                return Normalised(*layer(hidden, self._input("residual")))
            return Normalised(layer(hidden), None)

    def audit_launches(self, log: DeviceLog) -> None:
        if self._case.backend != "torch":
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


def _after_an_identity(
    hidden: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor
) -> Normalised:
    """The kernel of Beam's drafter first convolves, here with a single tap of 1."""
    tokens, width = hidden.shape
    tap, changes = hidden.new_ones(1, width), hidden.new_zeros(tokens, 1, 1)
    normalise = seams.get("kernels.convolving_norm")
    return Normalised(*normalise(hidden, changes, tap, residual, weight, EPSILON, tokens, width))


@functools.cache
def _config(backend: str, dtype: torch.dtype) -> Any:
    """A server that compiles its model gives Inductor the layer's code in torch."""
    return engine_config(model_configs.LLAMA, dtype, enforce_eager=backend == "cuda")


def _its_kernels(config: Any) -> Any:
    if not seams.find("kernels.norm_kernels"):
        return contextlib.nullcontext()
    return config.kernel_config.ir_op_priority.set_priority()
