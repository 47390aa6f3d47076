"""Tests the layers that keep a state: Qwen's gated delta net, and Mamba 2."""

import itertools
from typing import Any

import pytest

from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.recurrent import RecurrentCase

from . import SUITE_MARKS

pytestmark = SUITE_MARKS

# Prompts that cross the kernels' chunks of 64 and 128 tokens, and one shorter than the convolution.
_PROMPTS = (((130, 5), (2,), (64, 1, 3)),)
_MORE_PROMPTS = (((1,),), ((63,), (64,), (65,)), ((300, 300), ()), ((8192, 8192),), ((3,),) * 40)


def _layers(gpu: GpuTarget, tier: str) -> list[dict[str, Any]]:
    """vLLM has some of the delta net's steps in CUDA for bf16. In fp16, all are Triton's."""
    layers: list[dict[str, Any]] = [
        {"layer": "gdn", "backend": "triton"},
        {"layer": "mamba2", "value_size": 64},
    ]
    if tier == "quick":
        return [each | {"dtype": "fp16"} for each in layers]
    layers += [
        {"layer": "gdn"},
        {"layer": "gdn_interleaved", "backend": "triton", "key_heads": 4, "value_heads": 8},
        {"layer": "gdn", "backend": "triton", "key_heads": 1, "value_heads": 3, "key_size": 64},
        {"layer": "mamba2", "key_heads": 1, "value_heads": 8, "key_size": 64, "value_size": 80},
    ]
    dtypes = ("bf16", "fp16") if gpu.has_bf16 else ("fp16",)
    return [each | {"dtype": dtype} for each, dtype in itertools.product(layers, dtypes)]


def prompts(gpu: GpuTarget, tier: str) -> list[RecurrentCase]:
    chosen = _PROMPTS if tier == "quick" else _PROMPTS + _MORE_PROMPTS
    return [RecurrentCase(chunks=c, **layer) for layer in _layers(gpu, tier) for c in chosen]


def drafts(gpu: GpuTarget, tier: str) -> list[RecurrentCase]:
    return [
        RecurrentCase(chunks=chunks, decodes=3, drafts=count, **layer)
        for layer in _layers(gpu, tier)
        for count in ((2,) if tier == "quick" else (1, 2, 5))
        for chunks in (((), (), ()), ((9,), (20, 7)))
    ]


def padded(gpu: GpuTarget, tier: str) -> list[RecurrentCase]:
    return [
        RecurrentCase(chunks=((), (), ()), drafts=count, padding=1, **layer)
        for layer in _layers(gpu, tier)
        for count in ((0,) if tier == "quick" else (0, 2))
    ]


@pytest.mark.guard_cases(cases=prompts)
def test_chunked_prefill_and_decode(case, check_kernel):
    """Runs prompts in chunks beside decodes, in slots that hold an earlier request's state."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=drafts)
def test_state_after_rejected_drafts(case, check_kernel):
    """Each request goes on from its last accepted token, whether that was a draft or not."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=padded)
def test_padded_decodes(case, check_kernel):
    """The rows that pad a CUDA graph's step must change no request's state."""
    check_kernel(case)
