"""Lists each tier's set-ups. An engine takes seconds to start, so the quick tier shares a few."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.engine.deployed_setups import FEW_BLOCKS, FOR_LONG_BLOCKS
from pytest_vllm_guard.hardware.gpus import GpuTarget

Setups = Callable[[GpuTarget, str], list[EngineSetup]]

PLAIN = EngineSetup(prefix_caching=True, kv_blocks=FEW_BLOCKS, random_ids=False)
SYNC = EngineSetup(scheduling="sync", prefix_caching=True, kv_blocks=FEW_BLOCKS)
ACCEPTED = EngineSetup(speculation="accepted")
REJECTED = EngineSetup(speculation="rejected", drafts=2, scheduling="sync")
MIXED = EngineSetup(speculation="mixed", prefix_caching=True, kv_blocks=FEW_BLOCKS)

_QUICK = (
    PLAIN,
    SYNC,
    ACCEPTED,
    MIXED,
    REJECTED,
    EngineSetup(speculation="ngram", scheduling="sync", token_budget=128),
    EngineSetup(speculation="eagle", drafts=2),
    EngineSetup(speculation="mtp", drafts=1, token_budget=128),
)
_SPECULATIONS = (None, "ngram", "accepted", "rejected", "mixed", "eagle", "mtp")
_FULL = tuple(
    EngineSetup(
        scheduling=scheduling,
        speculation=speculation,
        drafts=1 if speculation == "mtp" else 3,
        runner=runner,
        prefix_caching=True,
        kv_blocks=FEW_BLOCKS,
    )
    for runner, scheduling, speculation in itertools.product(
        ("v1", "v2"), ("async", "sync"), _SPECULATIONS
    )
)

_GRAPHS = EngineSetup(cuda_graphs=True, prefix_caching=True, drafts=2)
HYBRID = replace(_GRAPHS, model="hybrid", speculation="mtp", prefix_caching=False)
_QUICK_MINIATURES = (
    replace(_GRAPHS, model="dense", speculation="eagle", kv_blocks=FEW_BLOCKS),
    replace(_GRAPHS, model="moe", speculation="ngram", scheduling="sync", token_budget=128),
    replace(_GRAPHS, model="mla", speculation="mtp", drafts=1),
    HYBRID,
)
_FULL_MINIATURES = (
    *(replace(each, speculation=None, scheduling="async") for each in _QUICK_MINIATURES),
    *(replace(each, speculation="ngram", scheduling="sync") for each in _QUICK_MINIATURES),
    replace(HYBRID, **FOR_LONG_BLOCKS),
)


def those(
    keep: Callable[[EngineSetup], object] = bool, quick: tuple[EngineSetup, ...] = _QUICK
) -> Setups:
    return lambda gpu, tier: list(filter(keep, _QUICK + _FULL if tier == "full" else quick))


def with_miniatures(tiny: Setups, keep: Callable[[EngineSetup], object] = bool) -> Setups:
    """A test for these asserts on no particular token, since a near tie may fall either way."""

    def draw(gpu: GpuTarget, tier: str) -> list[EngineSetup]:
        miniatures = _QUICK_MINIATURES + (_FULL_MINIATURES if tier == "full" else ())
        return [*tiny(gpu, tier), *filter(keep, miniatures)]

    return draw


ALL = those()
NONE = those(lambda _: False)
CORE = those(quick=(PLAIN, SYNC, MIXED))


def both_ways(setup: EngineSetup) -> list[EngineSetup]:
    """A stepped engine shows the cause. An unmodified AsyncLLM shows that users can meet it."""
    return [setup, replace(setup, driver="async_llm")]


def servers(gpu: GpuTarget, tier: str) -> list[EngineSetup]:
    """Lists server set-ups, with two ranks where possible. Faults are injected into the first."""
    ranks = 2 if gpu.simulated or gpu.count > 1 else 1
    base = EngineSetup(
        speculation="eagle",
        drafts=1,
        token_budget=512,
        max_requests=64,
        prefix_caching=True,
        tensor_parallel=ranks,
    )
    found = [base, replace(base, cuda_graphs=True), replace(base, cuda_graphs=True, fp8=True)]
    if gpu.place == "simulated-gpu":  # two ranks run on the CPU platform, which has no graphs
        found.append(replace(base, cuda_graphs=True, tensor_parallel=1))
    if tier == "full":
        found += [replace(base, fp8=True), replace(base, scheduling="sync", tensor_parallel=1)]
    return found
