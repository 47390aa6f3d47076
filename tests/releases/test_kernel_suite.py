"""The kernel suite on real releases: red where a bug is, and green where it is not."""

import itertools
import subprocess
from pathlib import Path

import pytest

from ci.maintain.suite_runs import python_of
from tests.support.helpers import FLASHINFER_ALONE, NEWEST, OLD
from tests.support.repository import with_a_jit_cache


def test_vllm_0_10_2_has_the_b200_sigfpe(run_suite):
    just_below = "test_shared_prefix and native and 12x1 and (q64x7-kv320 or q64x8-kv304)"
    run = run_suite(OLD, "-m", "b200", "--guard-emulate=0", "-k", f"vllm_27194 or ({just_below})")
    assert list(run.outcomes.values()) == ["failed", "failed", "passed", "passed"]
    below = list(run.results.values())[2:]
    assert {each["properties"]["guard_cascade"] for each in below} == {"not chosen by the backend"}
    crash, twin = list(run.results.values())[:2]
    assert "Crashed with SIGFPE" in crash["detail"]
    assert "vllm/v1/attention/backends/flashinfer.py" in crash["detail"]
    assert twin["finding"]["summary"] == "launch audit: launched with 16 KV heads, planned 8"
    assert "Known bug vllm_27194: move to vllm 0.11.0 or later" in run.output
    assert run.status == 1


def test_flashinfer_0_3_1_races_in_its_merge(run_suite):
    run = run_suite(OLD, "-m", "b200", "-k", "merge_race or (native and 12x1 and q64x7-kv320)")
    assert [r["known_bug"] for r in run.results.values()] == ["flashinfer_merge_race"] * 2


def test_the_newest_vllm_passes_the_quick_tier_and_says_it_was_simulated(run_suite, tmp_path):
    users_cache = tmp_path / "users"
    variables = {"FLASHINFER_WORKSPACE_BASE": users_cache, **with_a_jit_cache(tmp_path / "site")}
    # vLLM never calls the single decode, whose three modules would take CI two more minutes.
    run = run_suite(NEWEST, "-m", "b200", "-n2", "-k", "not test_single_decode", env=variables)
    assert run.status == 0
    assert "GPU: NVIDIA B200, SIMULATED" in run.output
    assert not users_cache.exists()
    passed = [result for result in run.record["results"] if result["outcome"] == "passed"]
    assert len(passed) >= 1000
    assert {result["evidence"] for result in passed} == {"emulated", "contract", "host-only"}
    by_default = [r for r in passed if r["case"].get("backend") == "default"]
    by_contract = [r for r in by_default if r["evidence"] == "contract"]
    assert {r["case"]["dtype"] for r in by_contract} == {"bf16", "fp16", "fp8"}
    assert not any("launches" in r["checks"] for r in by_contract), "nothing was downloaded"
    assert "These launchers were not checked" in run.output
    assert run.record["known_bugs"]["vllm_trtllm_soft_cap"]["status"] == "present"
    emulated = [result for result in passed if result["evidence"] == "emulated"]
    assert len(emulated) >= 500
    assert all(0 <= result["properties"]["guard_tolerance_used"] <= 1 for result in emulated)
    backends = {"fa2", "cuda-core", "auto", "native", "triton"}
    kinds = {(r["case"].get("backend"), r["case"].get("dtype")) for r in emulated}
    expected = set(itertools.product(backends, ("bf16", "fp16", "fp8")))
    assert kinds >= expected - {("native", "fp8")}  # vllm_fp8_query_without_trtllm
    families = {"attention", "mla", "moe", "recurrent", "rms_norm", "sampling", "sparse_index"}
    assert {result["case"]["kernel_family"] for result in emulated} == families | {"product"}
    cascades = {(r["properties"].get("guard_cascade"), "cascade" in r["checks"]) for r in passed}
    assert cascades == {(None, False), (None, True), ("not in this vLLM", False)}
    assert sum(result["case"].get("api") == "vllm" for result in passed) >= 100
    fixed = {name for name, bug in run.record["known_bugs"].items() if bug["status"] == "fixed"}
    assert fixed >= {
        "vllm_27194",
        "flashinfer_4002",
        "vllm_40023",
        "flashinfer_4267",
        "flashinfer_3871",
    }
    assert run.record["format_version"] == 1
    assert run.record["complete"]


def test_flashinfer_0_6_4_has_4002_and_needs_no_vllm(run_suite):
    run = run_suite(FLASHINFER_ALONE, "-m", "b200", "-k", "flashinfer_4002 or vllm_40023 or 27194")
    assert "vllm" not in run.record["stack"]
    assert [(r["outcome"], r["known_bug"] or r["reason"]) for r in run.results.values()] == [
        *[("not_checked", "vLLM is not installed")] * 2,
        ("failed", "flashinfer_4002"),
        ("failed", "vllm_40023"),
    ]


def test_without_vllm_its_kernels_are_not_checked(run_suite):
    run = run_suite(FLASHINFER_ALONE, "-m", "b200", "-k", "routing or rejection or sparse_indices")
    verdicts = {(r["outcome"], r["reason"]) for r in run.results.values()}
    assert verdicts == {("not_checked", "vLLM is not installed")}


def test_flashinfer_0_6_4_has_wrong_numbers_that_take_no_gpu_to_see(run_suite):
    bugs = ["flashinfer_4267", "flashinfer_3871", "flashinfer_4452"]
    run = run_suite(FLASHINFER_ALONE, "-m", "b200", "-k", " or ".join(bugs))
    found = [(r["outcome"], r["evidence"], r["known_bug"]) for r in run.results.values()]
    assert found == [("failed", "emulated", bug) for bug in bugs]
    assert "the request's output is all zeros" in run.output
    over_budget = run_suite(FLASHINFER_ALONE, "-m", "b200", "-k", bugs[0], "--guard-emulate=0")
    assert "Evidence host-only (quick tier): 1 passed" in over_budget.output
    assert over_budget.record["known_bugs"] == {}, "it must not be reported as fixed"


def test_flashinfer_3871_is_known_by_its_plan_too(run_suite):
    run = run_suite(FLASHINFER_ALONE, "-m", "b200", "-k", "speculative_decode and fa2 and d128")
    assert {result["known_bug"] for result in run.results.values()} == {"flashinfer_3871"}
    assert "it is the right plan for one query a request" in run.output


def test_a_run_that_checks_nothing_does_not_succeed(run_suite):
    run = run_suite(FLASHINFER_ALONE, "-m", "b200", "-k", "vllm_27194")
    assert run.status == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "Nothing was checked." in run.output


def test_flashinfer_1027_shows_on_an_rtx_3060_as_a_bug_with_no_fix(run_suite):
    run = run_suite(NEWEST, "-m", "rtx3060", "-k", "flashinfer_1027", "-x")
    assert run.record["complete"]
    assert (run.status, *run.outcomes.values()) == (0, "xfailed")
    assert "Known bug flashinfer_1027: no release has a fix" in run.output
    assert "Crashed with SIGFPE" in run.output
    strict = run_suite(NEWEST, "-m", "rtx3060", "-k", "flashinfer_1027", "--guard-known=fail")
    assert (strict.status, *strict.outcomes.values()) == (1, "failed")


def test_hardware_is_refused_where_there_is_none(run_suite, machine_with):
    hidden = {**machine_with("NVIDIA B200", "b200"), "CUDA_VISIBLE_DEVICES": ""}
    run = run_suite(NEWEST, "-m", "b200", "--guard-gpu=real", env=hidden)
    assert run.status == pytest.ExitCode.USAGE_ERROR
    assert not run.results


def test_the_command_runs_the_suite_from_any_folder(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --an-option-of-another-project\n")
    command = [Path(python_of(NEWEST)).with_name("vllm-guard"), "run", "kernel"]
    options = ["-m", "b200", "-k", "flashinfer_4002", "--guard-gpu=sim"]
    assert "1 passed" in subprocess.check_output([*command, *options], cwd=tmp_path, text=True)


def test_a_kernel_with_no_ptx_does_not_hide_what_follows_it(run_suite):
    """vLLM quantises the query with machine code, and FlashInfer then refuses it."""
    run = run_suite(NEWEST, "-m", "b200", "-k", "test_step and native and q20-kv20 and fp8")
    assert [r["known_bug"] for r in run.results.values()] == ["vllm_fp8_query_without_trtllm"]
