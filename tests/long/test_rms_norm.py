"""The RMSNorm family on each release."""

import pytest

from tests.releases.test_rms_norm import SUITE
from tests.support.helpers import MIDDLE, NEWEST, OLD


@pytest.mark.parametrize("stack", [OLD, MIDDLE, NEWEST])
def test_each_release_passes_with_the_evidence_that_its_kernels_allow(run_suite, stack):
    run = run_suite(stack, "-m", "b200", "-k", "t7-h1025-bf16", suite=SUITE)
    found = [(r["evidence"], r["checks"] or r["reason"]) for r in run.results.values()]
    assert found == [
        *[("host-only", ["launches", "refusals"])] * 2,
        (None, "this vLLM has no batch-invariant kernels")
        if stack == OLD
        else ("emulated", ["launches", "refusals", "kernel-faults", "races", "numbers"]),
    ]
    case = run.results["test_rms_norm[b200-cuda-t7-h1025-bf16-residual]"]["case"]
    assert (case["kernel_family"], case["hidden_size"]) == ("rms_norm", 1025)
