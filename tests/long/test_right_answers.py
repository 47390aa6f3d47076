"""A sound deployment ends with 0, what this machine lacks with 3, and vLLM's refusal with 1."""

import shlex
from dataclasses import replace

import pytest

from engine_tests.families import FAMILIES, SMALLEST, Family
from pytest_vllm_guard.datatypes.model_configs import LLAMA
from tests.long.test_rehearsal_faults import DIVIDES, IN_PROFILE, RUNNER
from tests.support.helpers import NEWEST


@pytest.fixture
def rehearse(vllm_guard, tmp_path):
    def run(family, stack=NEWEST, env=None):
        words = shlex.split(family.command(tmp_path))
        return vllm_guard(
            "rehearse", "--only=full", "--gpu=h100", "--", *words, stack=stack, env=env
        )

    return run


@pytest.mark.parametrize(
    ("family", "release"),
    [("ngram", "0.17.1"), ("eagle3", "0.19.0"), ("mtp", "0.26.0"), ("audio", "0.26.0")],
)
def test_a_sound_deployment_passes(rehearse, family, release):
    assert rehearse(FAMILIES[family], f"vllm-{release}").status == 0


def test_drafts_on_the_second_model_runner(rehearse):
    variables = {"VLLM_USE_V2_MODEL_RUNNER": "1"}
    wide = FAMILIES["ngram"].config
    speculation = {"method": "eagle", "num_speculative_tokens": 2}
    family = Family(wide, "--enforce-eager", speculation, wide | {"num_hidden_layers": 1})
    assert rehearse(family, "vllm-0.26.0", variables).status == 0


def test_a_pooling_model_gets_requests(rehearse):
    run = rehearse(FAMILIES["pooling"])
    assert (run.status, "serve: prompts that fill the context" in run.output) == (0, True)


def test_small_steps_are_not_taken_for_a_stall(rehearse):
    family = Family(LLAMA, f"{SMALLEST.flags} --long-prefill-token-threshold 24")
    assert rehearse(family).status == 0


def test_an_absent_package_is_a_gap(rehearse):
    connector = """--kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'"""
    run = rehearse(replace(SMALLEST, flags=f"{SMALLEST.flags} {connector}"))
    assert (run.status, "needs NIXL" in run.output) == (3, True)


@pytest.mark.parametrize(
    ("statement", "status", "words"),
    [
        ("raise ValueError('This cache is not supported')", 1, "This cache is not supported"),
        ("torch.empty(1 << 45)", 3, "this machine ran out of memory"),
        ("assert (torch.ones(1 << 20, device='cuda') > 0).any()", 3, "does not compute"),
        (f"{DIVIDES}(1, int((torch.ones(1 << 20, device='cuda') > 0)[0]))", 3, "SIGFPE"),
    ],
    ids=["refusal", "ram", "uncomputed", "crash"],
)
def test_whose_fault_a_failed_start_is(rehearse, altered_vllm, statement, status, words):
    altered = altered_vllm(RUNNER, IN_PROFILE, f"{IN_PROFILE}\n        {statement}")
    run = rehearse(SMALLEST, env=altered)
    assert (run.status, words in run.output) == (status, True)
