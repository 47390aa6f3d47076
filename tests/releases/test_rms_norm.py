"""The RMSNorm family gets ids, evidence and records from the registry, and catches faults."""

import pytest

from tests.support.helpers import MIDDLE, NEWEST, OLD

SUITE = "kernel_tests/test_rms_norm.py"
TRITON = "model_executor/determinism/batch_invariant.py"


@pytest.mark.parametrize("stack", [OLD, MIDDLE, NEWEST])
def test_each_release_passes_with_the_evidence_that_its_kernels_allow(run_suite, stack):
    run = run_suite(stack, "-m", "b200", "-k", "t7-h1025-bf16", suite=SUITE)
    found = [(r["evidence"], r["checks"] or r["reason"]) for r in run.results.values()]
    assert found == [
        *[("host-only", ["launches", "refusals"])] * 2,
        (None, "this vLLM has no batch-invariant kernels")
        if stack == OLD
        else ("emulated", ["launches", "refusals", "numbers"]),
    ]
    case = run.results["test_rms_norm[b200-cuda-t7-h1025-bf16-residual]"]["case"]
    assert (case["kernel_family"], case["hidden_size"]) == ("rms_norm", 1025)


@pytest.mark.parametrize(
    ("file", "old", "new", "symptom"),
    [
        (TRITON, "tl.sqrt(mean_sq + eps)", "tl.sqrt(mean_sq)", "output: token"),
        (TRITON, "sum_sq / n_cols", "sum_sq / (n_cols - 1)", "output: token"),
        (TRITON, "grid = (n_rows,)", "grid = (1,)", "launch audit: launched 1 blocks for 7 tokens"),
        (TRITON, "tl.sqrt(mean_sq + eps)", "tl.sqrt(n_cols)", "compilation: "),
    ],
    ids=["no epsilon", "the mean", "the grid", "a type"],
)
def test_a_planted_fault_is_caught(run_suite, altered_vllm, file, old, new, symptom):
    planted = altered_vllm(file, old, new)
    run = run_suite(NEWEST, "-x", "-m", "b200", "-k", "triton", suite=SUITE, env=planted)
    (caught,) = (result for result in run.results.values() if result["outcome"] == "failed")
    assert caught["finding"]["summary"].startswith(symptom)
    assert caught["known_bug"] is None
