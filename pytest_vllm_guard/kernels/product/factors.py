"""Draws quantised matrices. Their codes and scales are the inputs, so quantising costs no error."""

from __future__ import annotations

from typing import NamedTuple

import torch

from pytest_vllm_guard.formats.grids import nearest, power_of_two_above
from pytest_vllm_guard.kernels.tensors import draw, generator_for

FP8 = torch.float8_e4m3fn
_SPREADS = {"fp8": 64.0, "fp4": 3.0}


class Factor(NamedTuple):
    codes: torch.Tensor
    """These are floats that the format holds exactly, as [row, input]."""
    scales: torch.Tensor
    block: tuple[int, int]
    """So many rows and inputs share a scale."""

    def values(self) -> torch.Tensor:
        rows, inputs = self.codes.shape
        by_row = self.scales.repeat_interleave(min(self.block[0], rows), 0)[:rows]
        return self.codes * by_row.repeat_interleave(self.block[1], 1)[:, :inputs]


def draw_factor(
    name: str, rows: int, inputs: int, number: str, block: tuple[int, int], powers: bool = False
) -> Factor:
    """Scales differ up to eightfold, so that a neighbour's would show. FP8 holds those of FP4."""
    spread = _SPREADS[number]
    codes = nearest(draw(name, rows, inputs, dtype=torch.float32, scale=spread), number)
    shape = (-(-rows // block[0]), -(-inputs // block[1]))
    scales = 8 ** -torch.rand(shape, generator=generator_for(f"{name} scales")) / spread
    if number == "fp4":
        scales = nearest(scales, "fp8")
    return Factor(codes, power_of_two_above(scales) if powers else scales, block)
