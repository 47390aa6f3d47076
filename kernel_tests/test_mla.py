"""Tests multi-head latent attention, as DeepSeek's models have it."""

import pytest

from . import SUITE_MARKS, mla_sweeps

pytestmark = SUITE_MARKS


@pytest.mark.guard_cases(cases=mla_sweeps.on_flashinfer)
def test_flashinfers_mla(case, check_kernel):
    """Runs FlashInfer's own kernels, whose blocks merge their parts after a barrier."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=mla_sweeps.on_cutlass)
def test_cutlass_mla(case, check_kernel):
    """Runs CUTLASS's decode as FlashInfer compiles it, in which two blocks share each product."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=mla_sweeps.decodes)
def test_mla_decode(case, check_kernel):
    """Runs decodes, drafts and padded graphs on each of vLLM's backends that this GPU has."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=mla_sweeps.sparse_indices)
def test_sparse_indices(case, check_kernel):
    """Each position that a query has chosen must become its row in the cache or the workspace."""
    check_kernel(case)


@pytest.mark.guard_cases(cases=mla_sweeps.prefills)
def test_mla_prefill(case, check_kernel):
    """Runs prefills with no context, and with one that is read in one chunk or in several."""
    check_kernel(case)
