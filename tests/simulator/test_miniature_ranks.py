"""A miniature keeps each kind of a deployment's parallelism, and its nodes."""

from argparse import Namespace
from dataclasses import replace
from types import SimpleNamespace

import pytest
from vllm.engine.arg_utils import EngineArgs

from pytest_vllm_guard.engine.miniature import ranks
from pytest_vllm_guard.engine.start.vllm_serve import gpus_wanted
from pytest_vllm_guard.hardware.profiles import PROFILES

SIMULATED = PROFILES["h100"].simulated()
SHORT = {"tp": "tensor", "pp": "pipeline", "dp": "data", "dcp": "decode_context"}


def fitted(sizes, count="few", gpu=SIMULATED, has_weights=True, **more):
    """Returns the options, and the sentences."""
    given = {f"{SHORT[kind]}_parallel_size": size for kind, size in sizes.items()} | more
    given = {"all2all_backend": "allgather_reducescatter", "enable_expert_parallel": False} | given
    options = Namespace(**vars(EngineArgs(**given)))
    order, full_size = SimpleNamespace(ranks=count, gpu=gpu), SimpleNamespace(**vars(options))
    return options, " ".join(ranks.Ranks.chosen(full_size, order, has_weights).fit(options))


def sizes_of(options):
    sizes = {short: vars(options)[f"{kind}_parallel_size"] for short, kind in SHORT.items()}
    return {kind: size for kind, size in sizes.items() if size > 1}


@pytest.mark.parametrize(
    ("full", "small"),
    [
        ({}, {}),
        ({"tp": 8}, {"tp": 2}),
        ({"tp": 4, "pp": 3, "dp": 8}, {"tp": 2, "pp": 3, "dp": 2}),
        ({"tp": 8, "dcp": 4}, {"tp": 2, "dcp": 2}),
        ({"tp": 6, "dcp": 3}, {"tp": 6, "dcp": 3}),
    ],
)
def test_each_kind_in_use_has_the_fewest_ranks(full, small, monkeypatch):
    monkeypatch.setattr(ranks.os, "environ", {})
    options, said = fitted(full)
    assert (sizes_of(options), "ranks of" in said) == (small, full != small)
    assert sizes_of(fitted(full, "all")[0]) == full


@pytest.mark.parametrize(
    ("why", "words"),
    [
        ({"has_weights": False}, "its reference"),
        ({"gpu": replace(SIMULATED, simulated=False, count=1)}, "fewer than 2 GPUs"),
    ],
)
def test_one_rank_says_why(why, words):
    options, said = fitted({"tp": 8}, enable_expert_parallel=True, **why)
    assert (sizes_of(options), options.enable_expert_parallel) == ({}, False)
    assert words in said


def test_nodes_of_one_engine():
    first, _ = fitted({"tp": 8, "pp": 4}, nnodes=4, node_rank=3, master_addr="elsewhere")
    (second,) = ranks.other_nodes(first)
    assert (first.node_rank, second.node_rank, second.headless) == (0, 1, True)
    assert (gpus_wanted(second), second.master_addr) == ((4, 2), "127.0.0.1")


def test_nodes_of_replicas():
    first, said = fitted({"dp": 16}, data_parallel_size_local=8, data_parallel_hybrid_lb=True)
    (second,) = ranks.other_nodes(first)
    assert (first.data_parallel_size_local, second.data_parallel_start_rank) == (1, 1)
    assert (first.data_parallel_hybrid_lb, "2 nodes" in said) == (False, True)


def test_an_exchange_that_needs_another_library_is_named():
    backend = {"enable_expert_parallel": True, "all2all_backend": "deepep_low_latency"}
    options, said = fitted({"dp": 2}, **backend)
    assert options.all2all_backend == "allgather_reducescatter"
    assert "not deepep_low_latency" in said
