"""Tests the products of quantised matrices."""

import itertools
from typing import Any

import pytest

from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.product import ProductCase

from . import SUITE_MARKS

pytestmark = SUITE_MARKS

# Rows, outputs and inputs: a decode, tiles that are cut on every side, and a deep product.
_SHAPES = ((1, 256, 512), (130, 416, 384), (300, 1024, 2048))
_EXPERTS = (5, 0, 130, 64)
# Each format has blocks that work alone, and a cluster of pairs that share their tiles.
_TACTICS = {"fp8": (None, 24), "nvfp4": (None, 5)}


def on_triton(gpu: GpuTarget, tier: str) -> list[ProductCase]:
    shapes = _SHAPES[1:2] if tier == "quick" else _SHAPES
    has_fp8 = gpu.capability >= (8, 9)
    return [ProductCase("triton", "fp8_block", (m,), n, k) for m, n, k in shapes if has_fp8]


def on_deep_gemm(gpu: GpuTarget, tier: str) -> list[ProductCase]:
    """It compiles a kernel for each shape."""
    if tier == "quick" or gpu.capability[0] not in (9, 10):
        return []
    groupings: tuple[Any, ...] = ("contiguous", "masked")
    return [
        *(ProductCase("deep_gemm", "fp8_block", (m,), n, k) for m, n, k in _SHAPES),
        *(ProductCase("deep_gemm", "fp8_block", _EXPERTS, 256, 512, each) for each in groupings),
    ]


def on_cutlass(gpu: GpuTarget, tier: str) -> list[ProductCase]:
    """Each tactic takes a minute to compile."""
    if tier == "quick" or gpu.capability[0] != 10:
        return []
    formats: tuple[Any, ...] = tuple(_TACTICS)
    return [
        ProductCase("cutlass", name, (m,), n, k, tactic=tactic)
        for name, (m, n, k) in itertools.product(formats, _SHAPES)
        for tactic in _TACTICS[name]
    ]


@pytest.mark.guard_cases(cases=on_triton)
def test_tritons_product(case, check_kernel):
    """Runs vLLM's own product of FP8 with block scales."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=on_deep_gemm)
def test_deep_gemm(case, check_kernel):
    """Runs a linear layer, and experts of which one has no rows."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=on_cutlass)
def test_cutlass_product(case, check_kernel):
    """Runs FP8 and NVFP4 with the default tiles, and with others that an autotuner may choose."""
    check_kernel(case)
