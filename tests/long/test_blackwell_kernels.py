"""The open kernels for Blackwell have numbers. Each takes a minute to compile."""

import pytest

from tests.support.helpers import NEWEST


@pytest.mark.parametrize(
    ("gpu", "file", "chosen", "known_bug"),
    [
        ("b200", "flashinfer", "test_cutlass_prefill and q256", None),
        ("b200", "mla", "test_cutlass_mla and kv1500", "flashinfer_cutlass_mla_race"),
        ("b200", "products", "test_cutlass_product and m130", None),
        ("b200", "products", "test_deep_gemm", None),
        ("h100", "products", "test_deep_gemm", None),
    ],
)
def test_each_is_emulated(run_suite, gpu, file, chosen, known_bug):
    options = ("--guard-tier=full", "-m", gpu, "-k", chosen)
    run = run_suite(NEWEST, *options, suite=f"kernel_tests/test_{file}.py")
    assert {(r["evidence"], r["known_bug"]) for r in run.results.values()} == {
        ("emulated", known_bug)
    }
    assert run.status == 0
