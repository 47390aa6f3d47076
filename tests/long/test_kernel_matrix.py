"""The kernel suite where it is too slow to compile for every change."""

import pytest

from tests.support.helpers import FLASHINFER_ALONE, MIDDLE, NEWEST


def test_fa3_is_audited_on_hopper(run_suite):
    run = run_suite(FLASHINFER_ALONE, "-m", "h200", "-k", "(edges and fa3) or flashinfer_fa3")
    assert run.status == 0
    assert list(run.outcomes.values()).count("passed") > 300
    assert set(run.record["known_bugs"]) == {
        "flashinfer_fa3_int_workspace",
        "flashinfer_fa3_ragged_hnd",
    }


def test_fa3s_deadlock_in_fp8_is_found_and_its_fix_seen(run_suite):
    (old,) = run_suite(FLASHINFER_ALONE, "-m", "h200", "-k", "flashinfer_3578").results.values()
    assert (old["outcome"], old["known_bug"]) == ("failed", "flashinfer_3578")
    assert "deadlock in block" in old["finding"]["summary"]
    (new,) = run_suite(NEWEST, "-m", "h200", "-k", "flashinfer_3578").results.values()
    assert (new["outcome"], new["evidence"]) == ("passed", "emulated")


@pytest.mark.parametrize(
    ("old", "new", "summary"),
    [
        (
            "tile_size = TILE_SIZE_PREFILL",
            "tile_size = 512",
            "shared memory, where the GPU's limit",
        ),
        ("tile_size = TILE_SIZE_PREFILL", "tile_size = 48", "does not compile"),
    ],
)
def test_a_triton_kernel_is_compiled_for_the_class(run_suite, altered_vllm, old, new, summary):
    variables = altered_vllm("v1/attention/ops/triton_unified_attention.py", old, new)
    chosen = "triton and 12x1 and q2048-"
    (result,) = run_suite(NEWEST, "-m", "l4", "-k", chosen, env=variables).results.values()
    assert (result["outcome"], result["evidence"]) == ("failed", "host-only")
    assert summary in result["finding"]["summary"]


def test_the_merge_races_again_without_its_barrier(run_suite, altered):
    header = "data/include/flashinfer/attention/cascade.cuh"
    barrier = "on smaller `num_index_sets`\n    __syncthreads();"
    run = run_suite(NEWEST, "-k", "merge_race", env=altered("flashinfer", header, barrier, ""))
    assert "fixed it, so it has come back" in run.output


def test_a_missing_trtllm_gen_kernel_is_told_from_a_head_size_that_is_not_offered(run_suite):
    (bug,) = run_suite("flashinfer-0.6.11", "-m", "b200", "-k", "flashinfer_3343").results.values()
    assert (bug["outcome"], bug["known_bug"]) == ("failed", "flashinfer_3343")
    (older,) = run_suite(MIDDLE, "-m", "b200", "-k", "flashinfer_3343").results.values()
    assert older["reason"] == "this FlashInfer has no head size 512"


def test_trtllm_gen_is_launched_where_its_kernels_are_installed(run_suite):
    chosen = "(trtllm-gen and not known_bugs and not lengths) or (test_step and default)"
    run = run_suite(MIDDLE, "-m", "b200", "-k", chosen)
    assert run.status == 0
    assert list(run.outcomes.values()).count("passed") > 300


@pytest.mark.parametrize(
    ("old", "new", "outcome", "summary"),
    [
        ("= seq_lens_np % page_size", "= seq_lens_np % 8", "failed", "plan audit: request"),
        ("row_ptr + i + offset", "row_ptr + i + offset // 2", "failed", "the wrong pages"),
        ("def build(", "def build(self, novel): pass\n    def _build(", "error", "not recognise"),
    ],
)
def test_a_change_planted_in_vllm_is_told_apart(
    run_suite, altered_vllm, old, new, outcome, summary
):
    chosen = "test_step and native and d128 and 12x1 and q2to89x24"
    run = run_suite(
        NEWEST,
        "-m",
        "b200",
        "-k",
        chosen,
        env=altered_vllm("v1/attention/backends/flashinfer.py", old, new),
    )
    (result,) = run.results.values()
    assert result["outcome"] == outcome
    assert summary in result["finding"]["summary"]


def test_a_cache_write_that_we_cannot_stand_in_for_is_a_harness_error(run_suite, altered_vllm):
    old = "self.cache_dtype,\n                layer._k_scale"
    variables = altered_vllm(
        "v1/attention/backends/flashinfer.py", old, "'fp8_e5m2', layer._k_scale"
    )
    chosen = "test_step and native and d128 and 12x1 and q20-"
    (result,) = run_suite(NEWEST, "-m", "b200", "-k", chosen, env=variables).results.values()
    assert result["outcome"] == "error"
    assert "do not recognise the arguments of _C_cache_ops" in result["finding"]["summary"]


@pytest.mark.parametrize(
    ("package", "file", "old", "new", "chosen"),
    [
        (
            "flashinfer",
            "data/include/flashinfer/attention/prefill.cuh",
            "kv_idx + qo_len > kv_len + q_idx ||",
            "kv_idx + qo_len > kv_len + q_idx + 1 ||",
            "test_small_prefill and fa2 and d128",
        ),
        (
            "vllm",
            "v1/attention/ops/triton_attention_helpers.py",
            "(query_abs_pos - seq_offset) < SLIDING_WINDOW",
            "(query_abs_pos - seq_offset) <= SLIDING_WINDOW",
            "triton and window127 and 7x1 and kv161",
        ),
        (
            "vllm",
            "v1/attention/backends/flashinfer.py",
            "k_cache, v_cache = kv_cache.transpose(1, 2).split(",
            "v_cache, k_cache = kv_cache.transpose(1, 2).split(",
            "test_step and native and d128 and 12x1",
        ),
    ],
    ids=["FlashInfer's mask", "Triton's window", "vLLM's backend"],
)
def test_a_planted_fault_that_only_changes_numbers_is_caught(
    run_suite, altered, package, file, old, new, chosen
):
    run = run_suite(NEWEST, "-x", "-m", "b200", "-k", chosen, env=altered(package, file, old, new))
    (caught,) = (result for result in run.results.values() if result["outcome"] == "failed")
    assert (caught["evidence"], caught["known_bug"]) == ("emulated", None)
    assert caught["finding"]["summary"].startswith("output: ")
