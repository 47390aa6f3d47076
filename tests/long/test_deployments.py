"""`check` and the sweep, on more command lines and kinds of model."""

import json

import pytest

from ci.maintain.suite_runs import CHECKOUT, python_of
from tests.support.helpers import MIDDLE, MODELS, OLD, model_like

MOE = MODELS / "moe"


def test_the_longest_length_that_fits_is_advised(check):
    run = check(
        "--", "vllm", "serve", MOE, "-tp", "8", "--kv-cache-memory-bytes", 1 << 30, stack=OLD
    )
    longest = (1 << 30) // (62 * 2 * 128 * 2) // 16 * 16
    assert f"set --max-model-len to {longest} or less" in run.problems["memory"]


@pytest.mark.parametrize(
    ("changes", "words", "reason"),
    [
        ({}, ["--max-model-len=1000000"], "greater than the derived max_model_len"),
        ({"quantization_config": {"quant_method": "fp8"}}, ["-q", "awq"], "does not match"),
        (
            {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}},
            [],
            "not supported for the current GPU",
        ),
    ],
    ids=["length", "quantisation", "gpu"],
)
def test_what_vllm_refuses_is_given_in_its_words(check, write, changes, words, reason):
    model = model_like(write, "moe", **changes)
    run = check("--gpu=t4", "--", "vllm", "serve", model, *words, stack=OLD)
    assert run.status == 1
    assert reason in run.problems["configuration"]


def test_a_machine_with_too_few_gpus(check, machine_with, libraries):
    """Our stand-in plays the driver, of a GPU that `check` takes for a real one."""
    variables = machine_with("NVIDIA H100 80GB HBM3") | {
        "LD_PRELOAD": str(libraries / "libcuda.so.1")
    }
    run = check("--guard-gpu=real", "--", "vllm", "serve", MOE, "-tp", "8", env=variables)
    assert run.problems == {"GPUs": "it needs 8, and this machine has 1"}
    assert {each["evidence"] for each in run.record["results"]} == {"host-only"}


def test_the_sweep_finds_the_b200_crash_from_the_command_line_alone(run_suite):
    option = f"--guard-deployment=vllm serve {MOE} -tp 8"
    run = run_suite(OLD, option, "-k", "test_deployment and attention-short_shared")
    (result,) = run.results.values()
    assert (result["known_bug"], result["finding"]["kind"]) == ("vllm_27194", "crash")
    assert option in result["rerun"]


def test_a_command_line_that_cannot_start_fails_the_suite(run_suite):
    run = run_suite(OLD, f"--guard-deployment=vllm serve {MOE} -tp 7", "-k", "test_deployment")
    assert "must be divisible" in run.detail("test_the_command_line_starts[b200]")
    assert run.outcomes["test_its_attention[b200-unresolved]"] == "not_checked"


def test_check_sweeps_both_kinds_of_layer_of_a_hybrid_model(check):
    run = check("--sweep", "--", "vllm", "serve", MODELS / "hybrid", "--max-model-len=2048")
    passed = [each for each in run.record["results"] if each["outcome"] == "passed"]
    families = {each["case"].get("kernel_family") for each in passed if each["case"]}
    assert {"attention", "recurrent"} <= families
    engines = [each for each in passed if "driver" in (each["case"] or {})]
    assert {(e["case"]["model"], e["evidence"]) for e in engines} == {("tiny", "emulated")}


def test_a_suite_that_cannot_start_is_not_checked(vllm_guard, tmp_path):
    python = python_of(MIDDLE)
    run = vllm_guard("upgrade", "--from", python, "--to", python, "-k", "(", "--out", "out")
    assert run.status == 3
    assert "kernel suite did not finish. ERROR: Wrong expression" in run.output
    assert not json.loads((tmp_path / "out/new.json").read_text())["complete"]


def test_weights_that_do_not_fit(check):
    run = check("--gpu=h100", f"--model={MOE}", "--", "vllm", "serve", "/not/here")
    assert run.status == 1
    assert "the weights take about 894" in run.problems["memory"]
    assert "ESTIMATE" in run.output


def test_a_deployment_is_swept_up_to_its_limits(run_pytest):
    drafts = '{"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}'
    command = (
        f"vllm serve {MOE} -tp 8 --max-model-len 70000 --max-num-seqs 40 --no-async-scheduling "
        f"--attention-config.use_trtllm_attention=0 --speculative-config '{drafts}'"
    )
    suites = (CHECKOUT / name / "test_deployment.py" for name in ("kernel_tests", "engine_tests"))
    run = run_pytest(*suites, f"--guard-deployment={command}", "-k", "not generated")
    assert run.status == 0
    assert set(run.outcomes.values()) == {"passed"}
    longest = run.results["test_its_attention[b200-full_attention-last_chunk]"]["case"]
    assert (longest["query_lens"], longest["kv_lens"]) == ([16384], [70000])
    assert (longest["query_heads"], longest["kv_heads"], longest["backend"]) == (12, 1, "native")
    assert (
        run.results["test_its_attention[b200-full_attention-most_decodes]"]["case"]["requests"]
        == 40
    )
    assert run.results["test_its_attention[b200-full_attention-drafts]"]["evidence"] == "emulated"
    engine = run.results["test_its_scheduling[deployment-a_conversation]"]["case"]
    assert (engine["scheduling"], engine["speculation"], engine["drafts"]) == ("sync", "ngram", 2)
    assert run.results["test_its_scheduling[miniature-a_conversation]"]["evidence"] == "computed"
    assert run.record["deployments"]["b200"]["settings"]["max_model_len"] == 70000


def test_remote_code_runs_only_if_the_command_line_and_its_user_allow_it(check, write, tmp_path):
    trace = tmp_path / "ran"
    auto_map = {"AutoConfig": "own.Config"}
    model = model_like(write, "windowed", model_type="own", auto_map=auto_map)
    write(f"open({str(trace)!r}, 'w')", "model/own.py")
    cache = {"HF_HOME": str(tmp_path / "hub"), "VLLM_GUARD_ALLOW": str(trace)}
    run = check("--", "vllm", "serve", model, stack=OLD, env=cache)
    assert "contains custom code" in run.problems["configuration"]
    assert not trace.exists()
    asking = ("--", "vllm", "serve", model, "--trust-remote-code")
    assert (check(*asking, stack=OLD, env=cache).status, trace.exists()) == (3, False)
    check("--trust-code", *asking, stack=OLD, env=cache)
    assert trace.exists()
