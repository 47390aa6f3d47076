"""Tests vLLM's routing of tokens to experts, and its Triton kernels for the experts."""

import itertools
from typing import Any

import pytest

from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.moe import MoeCase

from . import SUITE_MARKS
from .geometry import usual_module

pytestmark = SUITE_MARKS

# Experts, those chosen, and the two sizes: of Mixtral, Qwen3-30B and DeepSeek-V3 on eight GPUs.
_MODELS = ((8, 2, 4096, 1792), (128, 8, 2048, 96), (256, 8, 7168, 256))


def routings(gpu: GpuTarget, tier: str) -> list[MoeCase]:
    kinds: tuple[Any, ...] = ("softmax", "grouped", "grouped_in_torch")
    shapes = ((16, 2),) if tier == "quick" else ((16, 2), (160, 6), (256, 8))
    axes = itertools.product(kinds, (9,) if tier == "quick" else (1, 9, 600), shapes)
    dtype = usual_module(gpu)["dtype"]
    return [MoeCase(kind, tokens, *shape, dtype=dtype) for kind, tokens, shape in axes]


def experts(gpu: GpuTarget, tier: str) -> list[MoeCase]:
    usual = {"dtype": usual_module(gpu)["dtype"]}
    variants: list[dict[str, Any]] = [usual, usual | {"crowded": True}, usual | {"ranks": 4}]
    if tier == "full":
        variants += [{"dtype": "fp16"}, usual | {"hidden_size": 200, "expert_size": 72}]
    counts = (1, 21) if tier == "quick" else (1, 21, 65, 600)
    cases = [MoeCase("given", tokens, **each) for tokens in counts for each in variants]
    if tier == "full":
        cases += [MoeCase("given", n, *model, **usual) for n in (1, 8192) for model in _MODELS]
    return list(dict.fromkeys(cases))


@pytest.mark.guard_cases(cases=routings)
def test_routing(case, check_kernel):
    """Each token must get the right experts with the right weights, and then their output."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=experts)
def test_experts(case, check_kernel):
    """Runs few tokens and many, spread out or crowded, and with most experts on other ranks."""
    check_kernel(case)
