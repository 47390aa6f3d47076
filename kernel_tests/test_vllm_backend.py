"""vLLM's FlashInfer backend: its metadata builder, its cache write and its forward pass."""

import pytest

from . import SUITE_MARKS, vllm_sweeps

pytestmark = SUITE_MARKS


@pytest.mark.guard_cases(cases=vllm_sweeps.steps)
def test_step(case, check_attention):
    """One step of prefills, decodes or both."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.graph_decodes)
def test_graph_decode(case, check_attention):
    """A decode step planned for a captured CUDA graph."""
    check_attention(case)


@pytest.mark.guard_cases(cases=vllm_sweeps.shared_prefixes)
def test_shared_prefix(case, check_attention):
    """Requests with a common prefix, on both sides of the thresholds for cascade attention."""
    check_attention(case)
