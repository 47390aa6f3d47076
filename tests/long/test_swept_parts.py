"""A deployment's sweep has numbers for its sampler, experts, sparse MLA and drafter."""

import pytest

from engine_tests.families import FAMILIES, Family
from pytest_vllm_guard.datatypes import model_configs
from tests.support.helpers import NEWEST

SPARSE = Family(model_configs.SPARSE_MLA, "--kv-cache-dtype fp8")
COMPRESSED = Family(
    model_configs.COMPRESSED_MLA, "--kv-cache-dtype fp8 --block-size 256", lengths=""
)
DRAFTED = Family(
    model_configs.LLAMA | {"num_hidden_layers": 8},
    speculation={"method": "eagle3", "num_speculative_tokens": 2},
    drafter=model_configs.EAGLE3 | {"num_attention_heads": 16, "num_key_value_heads": 1},
)


@pytest.fixture
def sweep(run_suite, tmp_path):
    def run(family, keywords, **options):
        command = f"--guard-deployment={family.command(tmp_path)}"
        suite = "kernel_tests/test_deployment.py"
        return run_suite(NEWEST, "-m", "b200", command, "-k", keywords, suite=suite, **options)

    return run


@pytest.mark.parametrize(
    ("family", "keywords", "file", "old", "new", "symptom"),
    [
        (
            SPARSE,
            "choosing",
            "models/deepseek_v32/attention.py",
            "indexer_n_head_scale = self.indexer.n_head",
            "indexer_n_head_scale = -self.indexer.n_head",
            "indexer: the worst key",
        ),
        (
            COMPRESSED,
            "by_4-choosing",
            "models/deepseek_v4/common/ops/save_partial_states.py",
            "ape_row = position % COMPRESS_RATIO",
            "ape_row = (position + 1) % COMPRESS_RATIO",
            ("indexer: ", "output: "),
        ),
        (
            FAMILIES["fp8_moe"],
            "narrow",
            "model_executor/layers/quantization/utils/flashinfer_utils.py",
            ".flip(dims=[1])",
            "",
            "output: token",
        ),
    ],
    ids=["an indexer takes the worst keys", "a compressor's place", "a gate stays first"],
)
def test_a_planted_fault_fails_each_case_that_passed(
    sweep, altered_vllm, family, keywords, file, old, new, symptom
):
    sound = sweep(family, keywords).results.values()
    assert {(each["outcome"], each["evidence"]) for each in sound} == {("passed", "contract")}
    for result in sweep(family, keywords, env=altered_vllm(file, old, new)).results.values():
        assert result["finding"]["summary"].startswith(symptom)


def test_a_drafter_and_a_sampler_are_swept_with_their_own_sizes(sweep):
    run = sweep(DRAFTED, "(its_drafter and decode_at_page_edge0) or drafts-greedy or its_experts")
    assert set(run.outcomes.values()) == {"passed"}
    layer = run.results["test_its_drafter[b200-full_attention-decode_at_page_edge0]"]["case"]
    assert (layer["query_heads"], layer["kv_heads"], layer["head_size"]) == (16, 1, 64)
    sampler = run.results["test_its_sampler[b200-drafts-greedy]"]["case"]
    assert (sampler["vocabulary"], sampler["drafts"], sampler["runner"]) == (4096, 2, "v2")
