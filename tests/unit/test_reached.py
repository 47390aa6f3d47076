"""Which tests of the shipped suites an upgrade runs for a deployment."""

from dataclasses import replace

import pytest

from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.engine.judgements import LayerKind
from pytest_vllm_guard.report.comparison import compare
from tests.unit.test_decision import FA2, SETTINGS, attention, run
from tests.unit.test_rehearse import whole

PLAIN = SETTINGS | {
    "dtype": "bfloat16",
    "block_size": 16,
    "kv_cache_layout": "HND",
    "max_model_len": 4096,
    "max_num_batched_tokens": 2048,
    "max_num_seqs": 8,
    "chunked_prefill": True,
    "speculative_tokens": 0,
    "streaming_input": False,
}
DRAFTS = PLAIN | {"speculation": "ngram", "speculative_tokens": 2}


@pytest.fixture
def chosen(vllm_guard, tmp_path):
    def chosen(*deployments):
        paths = [tmp_path / f"{index}.json" for index, _ in enumerate(deployments)]
        for path, fields in zip(paths, deployments, strict=True):
            replace(run(model_key="0" * 16, **fields), stack=versions()).write(path)
        options = ["--collect-only", "-q", "--guard-gpu=sim", "-m", "b200", "--guard-emulate=0"]
        options += [f"--guard-deployment={paths[0]}", *(f"--guard-reached={e}" for e in paths)]
        listed = vllm_guard("run", *options)
        assert listed.status == 0
        return [line.partition("::test_")[2] for line in listed.output.split() if "::" in line]

    return chosen


def bugs(tests):
    return {"_".join(each.split("_")[:2]) for each in tests if not each.startswith(("its", "the"))}


def test_a_plain_deployment_gets_its_sweeps_and_the_bugs_that_it_can_meet(chosen):
    tests = chosen({"settings": PLAIN})
    assert "its_attention[b200-full_attention-longest_decode]" in tests
    assert "its_generated_scenarios[deployment]" in tests
    assert bugs(tests) == {"vllm_46243", "vllm_top"}
    assert [each for each in tests if "-fa2-" in each or "miniature" in each] == []


def test_what_either_stack_reaches_is_run(chosen):
    hybrid = [LayerKind("Mamba layers", "MAMBA2", form="mamba2")]
    tests = chosen(
        {"settings": PLAIN | {"streaming_input": True}},
        {"settings": DRAFTS, "layers": hybrid},
        {"settings": PLAIN, "rehearsal": whole(kernels=[FA2])},
    )
    assert bugs(tests) > {"vllm_49377", "vllm_36917", "vllm_resample", "flashinfer_4002"}
    assert bugs(tests).isdisjoint({"flashinfer_1027", "flashinfer_3578", "vllm_42655"})
    assert "its_generated_scenarios[miniature]" in tests


@pytest.mark.parametrize(("is_its_own", "status"), [(False, 0), (True, 3)])
def test_a_run_of_everything_compares_with_one_of_the_reached(is_its_own, status):
    old = run(attention(own=True), attention(name="more", own=is_its_own))
    new = replace(run(attention(own=True)), ran_only_the_reached=True)
    assert compare(old, new).status == status
