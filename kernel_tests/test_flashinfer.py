"""Tests FlashInfer's public attention API."""

import pytest

from . import SUITE_MARKS, generated, sweeps

pytestmark = SUITE_MARKS


@pytest.mark.guard_cases(cases=sweeps.lengths)
def test_prefill_lengths(case, check_attention):
    """Runs one request of 1 to 128K tokens, for every page size and head count."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.edges)
def test_prefill_edges(case, check_attention):
    """Runs lengths at each page and tile boundary, and one token to either side."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.large_pages)
def test_large_pages(case, check_attention):
    """Runs prefills and decodes across the edge of a page of 128 to 1,024 tokens."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.paged_prefill)
def test_paged_prefill(case, check_attention):
    """Runs ragged, mixed and padded batches, in every layout, page order and data type."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.ragged_prefill)
def test_ragged_prefill(case, check_attention):
    """Runs the same batches with contiguous keys instead of pages."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.cutlass_prefill)
def test_cutlass_prefill(case, check_attention):
    """Runs Blackwell's open prefill, on lengths around its tiles and on hard logits."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.small_prefills)
def test_small_prefill(case, check_attention):
    """Covers every module, layout and page order in cases that are small enough to emulate."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.small_decodes)
def test_small_decode(case, check_attention):
    """Covers the decode kernels in cases that are small enough to emulate."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.like_vllm)
def test_vllms_tensors(case, check_attention):
    """Gives FA2 strided queries, and the cache and workspace that the installed vLLM would."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.hard_softmax)
def test_hard_softmax(case, check_attention):
    """Runs huge logits, very negative logits, and one dominant key at a page boundary."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.masked_rows)
def test_fully_masked_rows(case, check_attention):
    """With more queries than keys, the first queries see none."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.cascade)
def test_cascade_prefill(case, check_attention):
    """Attends to a shared prefix and to each request's own keys separately, then merges them."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.batch_decode)
def test_batch_decode(case, check_attention):
    """Runs one query for each of 1 to 200 requests."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.speculative_decode)
def test_speculative_decode(case, check_attention):
    """Runs several queries for each request, as when draft tokens are verified."""
    check_attention(case)


@pytest.mark.guard_cases(cases=generated.geometries)
def test_generated_geometry(case, check_attention):
    """Runs unusual page sizes, group sizes and lengths, drawn from --guard-seed."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.single_decode)
def test_single_decode(case, check_attention):
    """Runs one query, with no plan and no pages."""
    check_attention(case)
