"""vLLM's RMSNorm kernels."""

import itertools
from collections.abc import Iterator

import pytest

from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.rms_norm import RmsNormCase

from . import SUITE_MARKS

pytestmark = SUITE_MARKS

_KERNELS = (("cuda", False), ("cuda", True), ("triton", False), ("torch", False), ("torch", True))
_TOKENS = {"quick": (1, 7), "full": (1, 7, 33, 8192)}
# A head's size, one that no vector width divides, and those of real models.
_HIDDEN_SIZES = {"quick": (128, 1025, 4096), "full": (64, 128, 1025, 2880, 4096, 7168, 16384)}
# At the first, epsilon is half of the denominator. At the second, squares overflow fp16.
_HARD_SCALES = (1e-3, 1e3)


def _cases(gpu: GpuTarget, shapes: list[tuple[int, int]], scale: float) -> Iterator[RmsNormCase]:
    dtypes = ("bf16", "fp16") if gpu.has_bf16 else ("fp16",)
    for (backend, residual), shape, dtype in itertools.product(_KERNELS, shapes, dtypes):
        yield RmsNormCase(backend, *shape, dtype, scale, residual)


def shapes(gpu: GpuTarget, tier: str) -> list[RmsNormCase]:
    """The code in torch is the same for every shape, so it has only the hard scales."""
    cases = _cases(gpu, list(itertools.product(_TOKENS[tier], _HIDDEN_SIZES[tier])), 1.0)
    return [case for case in cases if case.backend != "torch"]


def hard_scales(gpu: GpuTarget, tier: str) -> list[RmsNormCase]:
    return [case for scale in _HARD_SCALES for case in _cases(gpu, [(3, 1025)], scale)]


@pytest.mark.guard_cases(cases=shapes)
def test_rms_norm(case, check_kernel):
    """Each kernel, with and without a residual, for one token or many."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=hard_scales)
def test_rms_norm_of_tiny_and_huge_values(case, check_kernel):
    """A kernel must keep epsilon, and must sum its squares in fp32."""
    check_kernel(case)
