"""Tests vLLM's attention backends: the metadata builder, the cache write and the forward pass."""

import pytest

from pytest_vllm_guard import seams

from . import SUITE_MARKS, vllm_sweeps

pytestmark = SUITE_MARKS


@pytest.mark.guard_cases(cases=vllm_sweeps.steps)
def test_step(case, check_attention):
    """Runs one step of prefills, decodes or both, on FlashInfer."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.other_steps)
def test_other_backend(case, check_attention):
    """Runs the same steps on vLLM's Triton kernels, and on FlashAttention."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.hard_softmax)
def test_hard_softmax(case, check_attention):
    """Runs huge logits, very negative logits, and one dominant key at a page boundary."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.graph_decodes)
def test_graph_decode(case, check_attention):
    """Runs a decode step that is planned for a captured CUDA graph, with and without padding."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.drafts)
def test_drafts(case, check_attention):
    """Verifies draft tokens under a speculative configuration, on the kernels that vLLM picks."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.large_pages)
def test_large_blocks(case, check_attention):
    """Runs prefills and decodes across the edge of a block of up to 1,024 tokens."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.shared_prefixes)
def test_shared_prefix(case, gpu, check_attention, request):
    """Runs requests that share pages, on both sides of the thresholds for a cascade, if any."""
    check_attention(case)
    cascade = "ran" if "cascade" in gpu.checks else "not chosen by the backend"
    if not seams.find("kernels.cascade"):
        cascade = "not in this vLLM"
    request.node.user_properties.append(("guard_cascade", cascade))


@pytest.mark.guard_cases(cases=vllm_sweeps.sinks)
def test_sinks(case, check_attention):
    """Gives each head a sink, as gpt-oss does, with and without a sliding window."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.layers_with_heads_of_their_own)
def test_heads_of_its_own(case, check_attention):
    """A builder must plan for the layer's heads, which some models vary from layer to layer."""
    check_attention(case)
