"""Miniatures whose ranks are processes of an unmodified server."""

import json
import shlex

import pytest

from engine_tests.families import Family
from pytest_vllm_guard.datatypes.model_configs import LLAMA, MLA
from tests.support.helpers import NEWEST

REPLICAS = "--enforce-eager -dp 2 --enable-expert-parallel"
DRAFTS = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture
def miniature(vllm_guard, tmp_path):
    def run(family, stack=NEWEST):
        words = ["rehearse", "--only=miniature", "--gpu=h100", "--json=record.json", "--"]
        done = vllm_guard(*words, *shlex.split(family.command(tmp_path)), stack=stack)
        (found,) = json.loads((tmp_path / "record.json").read_text())["deployments"].values()
        return done.status, found["miniature"]

    return run


@pytest.mark.parametrize(
    ("family", "contract"),
    [
        (Family(LLAMA, "-tp 2"), "FlashInfer's all-reduce"),
        (Family(LLAMA, "--enforce-eager -tp 2 --nnodes 2"), "ncclAllReduce"),
        (Family(LLAMA, "--enforce-eager -pp 2"), "ncclAllReduce"),
        (Family(MLA, "--enforce-eager -tp 2 -dcp 2"), "ncclAllGather"),
        (Family(MLA, REPLICAS, DRAFTS), "ncclReduceScatter"),
    ],
    ids=["tensors", "nodes", "stages", "context", "replicas"],
)
def test_two_ranks_give_the_references_numbers(miniature, family, contract):
    status, found = miniature(family)
    assert (status, found["ranks"], contract in found["contracts"]) == (0, 2, True)
    assert found["collectives"] > 1000


def test_vllm_44954_a_replica_skips_its_drafter_near_the_longest_context(miniature):
    status, found = miniature(Family(MLA, REPLICAS, DRAFTS), "vllm-0.19.0")
    failure = found["run"]["failure"]
    assert (status, failure["stage"]) == (1, "serve: the longest context")
    assert failure["finding"]["code"].startswith("ranks.")
    assert "in dummy_run" in failure["detail"]
    assert found["without"]["drafts"] == "passes"
