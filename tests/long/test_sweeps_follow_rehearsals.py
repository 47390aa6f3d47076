"""Sweeps follow rehearsals for the families and GPU classes that are too slow for CI."""

import pytest

from tests.releases import test_sweeps_follow_rehearsals as in_ci


@pytest.mark.parametrize(
    ("family", "gpu"), [("dense", "h100"), ("mla", "a100"), ("mla", "h100"), ("hybrid_gdn", "a100")]
)
def test_no_attention_kernel_is_left_out(vllm_guard, run_suite, tmp_path, family, gpu):
    in_ci.test_no_attention_kernel_is_left_out(vllm_guard, run_suite, tmp_path, family, gpu)
