"""FlashInfer's public attention API."""

import pytest

from . import SUITE_MARKS, generated, sweeps

pytestmark = SUITE_MARKS


@pytest.mark.guard_cases(cases=sweeps.lengths)
def test_prefill_lengths(case, check_attention):
    """One request of 1 to 128K tokens, for every page size and head count."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.edges)
def test_prefill_edges(case, check_attention):
    """One token either side of each page and tile edge."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.paged_prefill)
def test_paged_prefill(case, check_attention):
    """Ragged, mixed and padded batches, in every layout, page order and data type."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.ragged_prefill)
def test_ragged_prefill(case, check_attention):
    """The same batches with their keys end to end, in no pages."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.small_prefills)
def test_small_prefill(case, check_attention):
    """So that every module, layout and page order has its numbers checked with no GPU too."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.small_decodes)
def test_small_decode(case, check_attention):
    """The same for the decode kernels."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.hard_softmax)
def test_hard_softmax(case, check_attention):
    """Huge logits, very negative ones, and one key at a page's edge that outweighs the rest."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.masked_rows)
def test_fully_masked_rows(case, check_attention):
    """With more queries than keys, the first queries see none."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.cascade)
def test_cascade_prefill(case, check_attention):
    """A shared prefix and each request's own keys, attended apart and merged."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.batch_decode)
def test_batch_decode(case, check_attention):
    """One query a request, for 1 to 200 requests."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.speculative_decode)
def test_speculative_decode(case, check_attention):
    """Several queries a request, as when drafts are verified."""
    check_attention(case)


@pytest.mark.guard_cases(cases=generated.geometries)
def test_generated_geometry(case, check_attention):
    """Odd page sizes, groups and lengths, drawn from --guard-seed."""
    check_attention(case)


@pytest.mark.guard_cases(cases=sweeps.single_decode)
def test_single_decode(case, check_attention):
    """One query, with no plan and no pages."""
    check_attention(case)
