"""Runs a case through CUTLASS's products for Blackwell, as FlashInfer compiles them."""

from __future__ import annotations

import contextlib
from typing import Any

import flashinfer
import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.formats.layouts import fp4_pairs
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.product import BLOCK, ProductCase
from pytest_vllm_guard.kernels.product.call import ProductCall
from pytest_vllm_guard.kernels.product.factors import FP8, Factor
from pytest_vllm_guard.simulator.contracts.microscaling import tiled

# The kernel multiplies by the overall scale last, so the block scales can be so much larger.
_OVERALL_SCALE = 1 / 16


def prepare(case: ProductCase, gpu: Gpu) -> CutlassCall:
    if gpu.target.capability[0] != 10:
        raise NotChecked("we call CUTLASS's products only on a GPU with tensor memory")
    return CutlassCall(case, gpu)


class CutlassCall(ProductCall):
    def run(self) -> list[torch.Tensor]:
        ((left, right),), device = self.factors, self.gpu.device
        output = self.new_output(*self.case.rows)
        with self._choosing_the_tactic():
            if self.case.format == "fp8":
                a, b = (each.codes.to(FP8).to(device)[None] for each in (left, right))
                scales = (each.scales.flatten().to(device) for each in (left, right))
                flashinfer.bmm_fp8(a, b.mT, *scales, self.dtype, output[None], backend="cutlass")
            else:
                a, b = (fp4_pairs(each.codes).to(device) for each in (left, right))
                of_a, of_b = (_tiled_scales(each).to(device) for each in (left, right))
                overall = torch.tensor([_OVERALL_SCALE**2], device=device)
                arguments = (a, b.T, of_a, of_b.T, overall, self.dtype, output)
                flashinfer.mm_fp4(*arguments, backend="cutlass")
        return [output]

    def _choosing_the_tactic(self) -> contextlib.AbstractContextManager[Any]:
        """A server's autotuner may settle on any tile and cluster."""
        if (tactic := self.case.tactic) is None:
            return contextlib.nullcontext()
        return seams.around(
            "kernels.tactic", lambda choose, *given, **named: (choose(*given, **named)[0], tactic)
        )


def _tiled_scales(factor: Factor) -> torch.Tensor:
    codes = (factor.scales / _OVERALL_SCALE).to(FP8).view(torch.uint8)
    return tiled(codes).view(len(codes) + -len(codes) % BLOCK, -1)
