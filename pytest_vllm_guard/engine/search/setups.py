"""Chooses the engines that `explore` searches on, and the simpler ones that a find is tried on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pytest_vllm_guard.datatypes.engines import EngineSetup, Model, Speculation
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.deployed_setups import FEW_BLOCKS, FOR_LONG_BLOCKS, of_deployment
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.hardware.gpus import GpuTarget

Setups = dict[str, EngineSetup | NotChecked]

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
    yield replace(plain, scheduling="sync", speculation="mixed")
    yield replace(plain, prefix_caching=False, speculation="accepted", token_budget=128)
    yield replace(plain, random_ids=False)


def matrix(gpu: GpuTarget, tier: str, shards: int) -> Setups:
    return _in_shards({each.id: each for each in _of_families()}, shards)


def for_deployment(gpu: GpuTarget, tier: str, deployment: Deployment, shards: int) -> Setups:
    """The tiny model has its scheduling. It is faster and exact, and runs out of blocks."""
    found = of_deployment(gpu, tier, deployment)
    if isinstance(tiny := found["deployment"], EngineSetup):
        found["deployment"] = replace(tiny, kv_blocks=FEW_BLOCKS)
    return _in_shards(found, shards)


def _in_shards(setups: Setups, shards: int) -> Setups:
    """Repeats set-ups until each of so many workers has one. A name seeds its search."""
    real = {name: each for name, each in setups.items() if isinstance(each, EngineSetup)}
    repeats = itertools.islice(itertools.cycle(real), -len(real) % shards)
    return setups | {f"{name}-{number}": real[name] for number, name in enumerate(repeats, 2)}


def simpler_fields(setup: EngineSetup) -> dict[str, Any]:
    """Gives each field a plainer value, if it can have one."""
    plainest = {
        **dict.fromkeys(("speculation", "kv_blocks", "runner")),
        **dict.fromkeys(("cuda_graphs", "prefix_caching"), False),
        "model": "tiny",
        "scheduling": "sync",
        "random_ids": True,
        "token_budget": setup.max_model_len,
    }
    return {name: value for name, value in plainest.items() if getattr(setup, name) != value}
