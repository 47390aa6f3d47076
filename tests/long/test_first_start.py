"""A rehearsal's memory does not depend on what earlier ones have compiled."""

import json

import pytest

from pytest_vllm_guard.datatypes.model_configs import LLAMA
from pytest_vllm_guard.report.record import RunRecord
from tests.support.helpers import MIDDLE, NEWEST


@pytest.mark.parametrize("stack", [MIDDLE, NEWEST])
def test_a_second_rehearsal_gets_the_kv_cache_of_the_first(stack, vllm_guard, write, tmp_path):
    """The compiler makes an example of these embeddings, which is larger than any activation."""
    write(json.dumps(LLAMA | {"vocab_size": 1 << 19}), "model/config.json")
    words = ["rehearse", "--guard-gpu=sim", "--gpu=l4", "--only=full", "--last-stage=warm-up"]
    words += ["--json=out.json", "--", "vllm", "serve", "model", "--max-model-len=512"]

    def memory():
        vllm_guard(*words, "--max-num-seqs=4", "-cc.cudagraph_mode=NONE", stack=stack)
        found = RunRecord.read(tmp_path / "out.json").deployment.rehearsal
        return found.activations_gib, found.kv_tokens

    first = memory()
    assert first[0] >= 1
    assert first[1]
    assert memory() == first
