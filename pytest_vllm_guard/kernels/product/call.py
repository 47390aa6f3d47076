"""Holds what the products of every library have in common."""

from __future__ import annotations

import functools
import math

import torch

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.comparison import largest_share, row_errors, tolerance
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.launches import require_launches
from pytest_vllm_guard.kernels.product import BLOCK, ProductCase
from pytest_vllm_guard.kernels.product.factors import Factor, draw_factor
from pytest_vllm_guard.kernels.protocol import KernelCall
from pytest_vllm_guard.kernels.tensors import torch_type
from pytest_vllm_guard.simulator.cuda.log import DeviceLog

NVFP4_GROUP = 16
_KERNELS = {"cutlass": "GemmUniversal", "deep_gemm": "gemm_1d[12]d", "triton": "block_scaled_mm"}


class ProductCall(KernelCall[list[torch.Tensor]]):
    """Its output is each expert's rows. A linear layer is one expert."""

    scales_are_powers = False

    def __init__(self, case: ProductCase, gpu: Gpu) -> None:
        if gpu.target.capability < (8, 9):
            raise NotChecked("this GPU does not multiply in FP8")
        self.case, self.gpu, self.dtype = case, gpu, torch_type(case.dtype, gpu)
        # Drawing a weight costs as much as multiplying it by a few tiles of rows.
        tiles = sum(math.ceil(rows / BLOCK) + 2 for rows in case.rows)
        self.emulation_cost = tiles * BLOCK * case.outputs * case.inputs

    @functools.cached_property
    def factors(self) -> list[tuple[Factor, Factor]]:
        """Holds each expert's activations and weight."""
        return [
            (
                self._draw(f"activations {expert}", rows, 1),
                self._draw(f"weight {expert}", self.case.outputs, BLOCK),
            )
            for expert, rows in enumerate(self.case.rows)
        ]

    def _draw(self, name: str, rows: int, block_rows: int) -> Factor:
        case = self.case
        number, block = {
            "fp8": ("fp8", (rows, case.inputs)),
            "fp8_block": ("fp8", (block_rows, BLOCK)),
            "nvfp4": ("fp4", (1, NVFP4_GROUP)),
        }[case.format]
        name = f"{case.id} {name}"
        return draw_factor(name, rows, case.inputs, number, block, self.scales_are_powers)

    def new_output(self, *rows: int) -> torch.Tensor:
        shape = (*rows, self.case.outputs)
        return torch.full(shape, math.nan, dtype=self.dtype, device=self.gpu.device)

    def audit_launches(self, log: DeviceLog) -> None:
        require_launches(log, _KERNELS[self.case.backend], 1, "the product")

    def compare(self, output: list[torch.Tensor]) -> float:
        """The inputs are exact. The output's rounding takes half a step, and the sums the rest."""
        errors = [
            row_errors(got.cpu(), activations.values() @ weight.values().T)
            for got, (activations, weight) in zip(output, self.factors, strict=True)
            if len(got)
        ]
        allowed = tolerance(self.dtype, roundings=1)
        return largest_share("output", torch.cat(errors), allowed, "row {}".format)
