"""Runs a case through vLLM's products with block scales: DeepGEMM's, and its own in Triton."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.product import BLOCK, ProductCase
from pytest_vllm_guard.kernels.product.call import ProductCall
from pytest_vllm_guard.kernels.product.factors import FP8, Factor


def prepare(case: ProductCase, gpu: Gpu) -> ProductCall:
    return TritonCall(case, gpu) if case.backend == "triton" else DeepGemmCall(case, gpu)


def _on(gpu: Gpu, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return codes.to(FP8).to(gpu.device), scales.to(gpu.device)


class TritonCall(ProductCall):
    def run(self) -> list[Tensor]:
        (a, of_a), (b, of_b) = (_on(self.gpu, *each[:2]) for each in self.factors[0])
        return [seams.get("kernels.block_product")(a, b, of_a, of_b, [BLOCK, BLOCK], self.dtype)]


class DeepGemmCall(ProductCall):
    def __init__(self, case: ProductCase, gpu: Gpu) -> None:
        super().__init__(case, gpu)
        self._library = seams.find("kernels.deep_gemm")
        if not self._library or not self._library.is_deep_gemm_supported():
            raise NotChecked("this vLLM has no DeepGEMM for this GPU")
        self.scales_are_powers = gpu.target.capability >= (10, 0)

    def run(self) -> list[Tensor]:
        if self.case.grouping != "none":
            return self._contiguous() if self.case.grouping == "contiguous" else self._masked()
        output = self.new_output(*self.case.rows)
        self._library.fp8_gemm_nt(*(_on(self.gpu, *each[:2]) for each in self.factors[0]), output)
        return [output]

    def _contiguous(self) -> list[Tensor]:
        """Each expert's rows start at a multiple of the alignment. Those between have no expert."""
        counts, unit = self.case.rows, self._library.get_mk_alignment_for_contiguous_layout()[0]
        heights = [count + -count % unit for count in counts]
        owners = [
            expert if row < count else -1
            for expert, (count, height) in enumerate(zip(counts, heights, strict=True))
            for row in range(height)
        ]
        rows = _on(self.gpu, *map(torch.cat, self._activations(heights)))
        output = self.new_output(len(owners))
        self._library.m_grouped_fp8_gemm_nt_contiguous(
            rows, self._weights(), output, self._integers(owners)
        )
        return [part[:count] for part, count in zip(output.split(heights), counts, strict=True)]

    def _masked(self) -> list[Tensor]:
        """Each expert has room for as many rows, and the kernel reads how many are in use."""
        counts = self.case.rows
        height = max(counts) + -max(counts) % BLOCK
        rows = _on(self.gpu, *map(torch.stack, self._activations(itertools.repeat(height))))
        output, mean = self.new_output(len(counts), height), -(-sum(counts) // len(counts))
        self._library.fp8_m_grouped_gemm_nt_masked(
            rows, self._weights(), output, self._integers(counts), mean
        )
        return [part[:count] for part, count in zip(output, counts, strict=True)]

    def _activations(self, heights: Iterable[int]) -> Iterable[tuple[Tensor, ...]]:
        """Returns all experts' codes, and then their scales. Unused rows are NaN."""

        def padded(factor: Factor, height: int) -> tuple[Tensor, Tensor]:
            below = (0, 0, 0, height - len(factor.codes))
            pad = torch.nn.functional.pad
            return pad(factor.codes, below, value=torch.nan), pad(factor.scales, below, value=1)

        return zip(*map(padded, (left for left, _ in self.factors), heights), strict=True)

    def _weights(self) -> tuple[Tensor, Tensor]:
        parts = zip(*(weight[:2] for _, weight in self.factors), strict=True)
        return _on(self.gpu, *map(torch.stack, parts))

    def _integers(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.gpu.device)
