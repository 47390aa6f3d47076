"""Chooses the engines that `explore` searches on, and the simpler ones that a find is tried on."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pytest_vllm_guard.datatypes.engines import EngineSetup, Model, Speculation
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.deployed_setups import FEW_BLOCKS, FOR_LONG_BLOCKS, of_deployment
from pytest_vllm_guard.engine.drivers import descriptions
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.hardware.gpus import GpuTarget

Setups = dict[str, EngineSetup | NotChecked]

_PARALLELISMS = ("tensor_parallel", "pipeline_parallel")
_WITH_ADAPTERS = 4
"""With adapters, vLLM wants room in one step for every request's drafts."""
_BY_EXPERT = {"enable_expert_parallel": True}
_DRAFTERS: dict[Model, tuple[Speculation, ...]] = {
    "tiny": ("mixed", "eagle", "mtp", "ngram"),
    "dense": ("eagle",),
    "moe": ("ngram",),
    "mla": ("mtp",),
    "hybrid": ("mtp",),
}


def features_of(facts: Mapping[str, Any]) -> list[str]:
    """`facts` has the fields of a set-up."""
    features = {
        "speculation": facts["speculation"],
        "prefix caching": facts["prefix_caching"],
        "async scheduling": facts["scheduling"] == "async",
        "graphs": facts["cuda_graphs"],
        "quantisation": facts["quantised"],
        "adapters": facts["adapters"],
        "structured output": True,
        "parallelism": facts["tensor_parallel"] * facts["pipeline_parallel"] > 1,
    }
    return [name for name, is_on in features.items() if is_on]


def _of_families() -> Iterator[EngineSetup]:
    """Each family has all features on, with and without a drafter. The tiny model tries more."""
    for model, drafters in _DRAFTERS.items():
        usual = EngineSetup(model=model, prefix_caching=True, cuda_graphs=True, drafts=2)
        if model == "hybrid":
            usual = replace(usual, **FOR_LONG_BLOCKS)
        else:
            usual = replace(usual, kv_blocks=FEW_BLOCKS)
        yield usual
        for each in drafters:
            # vLLM looks up n-grams on the host, which needs each step's tokens.
            yield replace(
                usual, speculation=each, scheduling="sync" if each == "ngram" else "async"
            )
    plain = EngineSetup(kv_blocks=FEW_BLOCKS, prefix_caching=True)
    yield replace(plain, scheduling="sync", speculation="mixed", token_budget=128)
    yield replace(plain, prefix_caching=False, speculation="accepted")
    yield replace(plain, random_ids=False)


def _with_weights_and_ranks() -> Iterator[EngineSetup]:
    usual = EngineSetup(prefix_caching=True, cuda_graphs=True, drafts=2, kv_blocks=FEW_BLOCKS)
    dense = replace(usual, model="dense", speculation="eagle", quantised=True, adapters=True)
    dense = replace(dense, max_requests=_WITH_ADAPTERS)
    yield from (dense, replace(dense, tensor_parallel=2))
    yield replace(usual, model="moe", quantised=True, adapters=True)
    yield replace(usual, model="mla", speculation="mtp", adapters=True, max_requests=_WITH_ADAPTERS)
    yield replace(usual, model="hybrid", adapters=True, kv_blocks=None, **FOR_LONG_BLOCKS)
    yield replace(usual, model="moe", tensor_parallel=2, arguments=_BY_EXPERT)
    yield replace(usual, speculation="mixed", tensor_parallel=2)
    yield replace(usual, pipeline_parallel=2)


def _with_other_arguments() -> Iterator[EngineSetup]:
    """None of these may change an answer. Each set-up is named after its first."""
    plain = EngineSetup(prefix_caching=True, kv_blocks=FEW_BLOCKS, drafts=2)
    drafted = replace(plain, speculation="mixed")
    windowed = replace(plain, windowed=True, kv_blocks=2 * FEW_BLOCKS)
    by_priority = {"scheduling_policy": "priority", "long_prefill_token_threshold": 7}
    of_drafts = {"speculative_config.draft_sample_method": "probabilistic"}
    sizes = [[1, 1, 2], [2, 2, 1], [3, 8, 0]]
    by_batch = {"speculative_config.num_speculative_tokens_per_batch_size": sizes}
    yield replace(windowed, speculation="eagle", kv_blocks=3 * FEW_BLOCKS)
    yield replace(drafted, max_requests=3, arguments=by_priority)
    yield replace(plain, arguments={"enable_prompt_embeds": True, "stream_interval": 2})
    yield replace(drafted, arguments={"logprobs_mode": "processed_logprobs", **of_drafts})
    yield replace(windowed, arguments={"kv_offloading_size": 0.01})
    yield replace(drafted, arguments=by_batch)
    yield replace(drafted, arguments={"async_scheduling_depth": 3, "watermark": 0.1})
    yield replace(plain, speculation="ngram", arguments={"speculative_config.method": "ngram_gpu"})


def matrix(gpu: GpuTarget, tier: str, shards: int) -> Setups:
    found = (*_of_families(), *_with_weights_and_ranks(), *_with_other_arguments())
    return _in_shards({each.id: each for each in found}, shards)


def for_deployment(gpu: GpuTarget, tier: str, deployment: Deployment, shards: int) -> Setups:
    """The tiny model has its scheduling. It is faster and exact, and runs out of blocks."""
    found = of_deployment(gpu, tier, deployment)
    if isinstance(tiny := found["deployment"], EngineSetup):
        found["deployment"] = tiny = replace(tiny, kv_blocks=FEW_BLOCKS)
        if deployment.settings["speculation"] not in (None, "ngram"):
            # A trained drafter is right far more often than one with seeded weights.
            found["sure-drafts"] = replace(tiny, speculation="accepted")
    if isinstance(own := found.get("miniature"), EngineSetup):
        with contextlib.suppress(NotChecked):  # the miniature's own test says why
            found |= _variants_of(own, deployment)
    return _in_shards(found, shards)


def _variants_of(own: EngineSetup, deployment: Deployment) -> Setups:
    """Each is a set-up of its own, since ranks are slow and we cannot adapt every model."""
    described, found = descriptions.of(own, deployment), Setups()
    if described.has_adapters:
        found["adapters"] = own = replace(own, adapters=True, max_requests=_WITH_ADAPTERS)
    sizes = {name: min(deployment.settings[f"{name}_size"], 2) for name in _PARALLELISMS}
    if (ranks := replace(own, **sizes)).ranks > 1:
        by_expert = described.shares_experts and ranks.tensor_parallel > 1
        found["ranks"] = replace(ranks, arguments=_BY_EXPERT if by_expert else {})
    return found


def _in_shards(setups: Setups, shards: int) -> Setups:
    """Repeats set-ups until each of so many workers has one. A name seeds its search."""
    real = {name: each for name, each in setups.items() if isinstance(each, EngineSetup)}
    repeats = itertools.islice(itertools.cycle(real), -len(real) % shards)
    return setups | {f"{name}-{number}": real[name] for number, name in enumerate(repeats, 2)}


def simplifications(setup: EngineSetup) -> list[dict[str, Any]]:
    """Lists changes that each make one thing plainer."""
    plainest = {
        **dict.fromkeys(("speculation", "kv_blocks", "runner")),
        **dict.fromkeys(("cuda_graphs", "prefix_caching", "windowed", "quantised"), False),
        **dict.fromkeys(("tensor_parallel", "pipeline_parallel"), 1),
        "adapters": False,
        "model": "tiny",
        "scheduling": "sync",
        "random_ids": True,
        "token_budget": setup.max_model_len,
    }
    changes = [{name: value} for name, value in plainest.items() if getattr(setup, name) != value]
    return changes + [{"without": name} for name in setup.arguments]


def changed(setup: EngineSetup, *changes: dict[str, Any]) -> EngineSetup:
    """What depends on a thing goes with it."""
    for change in changes:
        fields = {name: value for name, value in change.items() if name != "without"}
        if "model" in change:
            fields |= {"adapters": False, "quantised": False}
        gone = {change.get("without"), "speculation" in change and "speculative_config"}
        kept = {k: v for k, v in setup.arguments.items() if gone.isdisjoint({k, k.split(".")[0]})}
        setup = replace(setup, **fields, arguments=kept)
    return setup
