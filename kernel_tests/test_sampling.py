"""Tests top-k and top-p, and the samplers of the model runners."""

import functools
import itertools
from typing import Any

import pytest

from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.sampling import SamplingCase

from . import SUITE_MARKS

pytestmark = SUITE_MARKS

# One that no block divides, and those of Llama 2, Qwen3 and Gemma 3.
_VOCABULARIES = {"quick": (9001,), "full": (9001, 32000, 151936, 262208)}
_LIMITS = {
    "quick": ((4, None), (None, 0.7), (20, 0.95)),
    "full": ((1, None), (4, None), (5000, None), (None, 0.01), (None, 0.7), (20, 0.95), (3, 0.5)),
}
_LOGITS: tuple[Any, ...] = ("peaked", "flat", "constrained")


def masks(gpu: GpuTarget, tier: str) -> list[SamplingCase]:
    requests = (9,) if tier == "quick" else (1, 9, 300)
    axes = itertools.product(_VOCABULARIES[tier], _LIMITS[tier], requests, _LOGITS)
    return [SamplingCase("mask", n, size, *limits, logits) for size, limits, n, logits in axes]


def draws(gpu: GpuTarget, tier: str) -> list[SamplingCase]:
    """FlashInfer's module takes minutes to compile, so the quick tier has none."""
    shapes = ((900, 1001), (9, 151936)) if tier == "full" else ()
    axes = itertools.product(shapes, _LIMITS["quick"], _LOGITS)
    return [SamplingCase("flashinfer", *shape, *limits, logits) for shape, limits, logits in axes]


def drafts(gpu: GpuTarget, tier: str) -> list[SamplingCase]:
    counts = (2,) if tier == "quick" else (1, 2, 7)
    greedy = itertools.product(_VOCABULARIES[tier], counts)
    random = itertools.product(_LOGITS[:1] if tier == "quick" else _LOGITS, counts)
    return [
        *(SamplingCase("rejection", 16, size, drafts=n, greedy=True) for size, n in greedy),
        *(SamplingCase("rejection", 1200, 1001, logits=logits, drafts=n) for logits, n in random),
        *(SamplingCase("rejection", 16, size, drafts=2) for size in _VOCABULARIES[tier]),
        *_with_settings("rejection", tier, drafts=2),
    ]


def samples(gpu: GpuTarget, tier: str) -> list[SamplingCase]:
    greedy = [SamplingCase("runner", 4, size, greedy=True) for size in _VOCABULARIES[tier]]
    return [*greedy, *_with_settings("runner", tier)]


def _with_settings(sampler: Any, tier: str, drafts: int = 0) -> list[SamplingCase]:
    """A request that has a seed keeps its step off FlashInfer's sampler."""
    make = functools.partial(SamplingCase, sampler, drafts=drafts)
    # The filter is slow to compile for each vocabulary, so the quick tier's is that of the masks.
    cases = [make(150, 1001, temperature=0.4), make(9, 9001, 2, 0.95, temperature=2, seeded=True)]
    if tier == "full":
        axes = itertools.product(((1200, 1001), (9, 151936)), (True, False))
        cases += [make(*shape, 4, 0.95, temperature=0.4, seeded=seeded) for shape, seeded in axes]
    return cases


@pytest.mark.guard_cases(cases=lambda gpu, tier: masks(gpu, tier) + draws(gpu, tier))
def test_top_k_and_top_p(case, check_kernel):
    """vLLM must keep the tokens within each request's limits, and FlashInfer draw from those."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=drafts)
def test_rejection_sampler(case, check_kernel):
    """Drafts must change neither a greedy request's tokens nor the odds of another's."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=samples)
def test_runners_sampler(case, check_kernel):
    """Each model runner must give a greedy request the best token, and another the right odds."""
    check_kernel(case)
