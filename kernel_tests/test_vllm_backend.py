"""vLLM's attention backends: the metadata builder, the cache write and the forward pass."""

import pytest

from . import SUITE_MARKS, vllm_sweeps

pytestmark = SUITE_MARKS


@pytest.mark.guard_cases(cases=vllm_sweeps.steps)
def test_step(case, check_attention):
    """One step of prefills, decodes or both, on FlashInfer."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.other_steps)
def test_other_backend(case, check_attention):
    """The same steps on vLLM's Triton kernels, and on a real GPU on FlashAttention too."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.hard_softmax)
def test_hard_softmax(case, check_attention):
    """Huge logits, very negative ones, and one key at a page's edge that outweighs the rest."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.graph_decodes)
def test_graph_decode(case, check_attention):
    """A decode step planned for a captured CUDA graph."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.shared_prefixes)
def test_shared_prefix(case, check_attention):
    """Requests with a common prefix, on both sides of the thresholds for cascade attention."""
    check_attention(case)
