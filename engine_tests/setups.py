"""Lists each tier's set-ups. An engine takes seconds to start, so the quick tier shares a few."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.hardware.gpus import CPU_PLATFORM, GpuTarget

Setups = Callable[[GpuTarget, str], list[EngineSetup]]

FEW_BLOCKS = 10
"""This leaves room for one request of the longest length, and little more."""

PLAIN = EngineSetup(prefix_caching=True, kv_blocks=FEW_BLOCKS, random_ids=False)
SYNC = EngineSetup(scheduling="sync", prefix_caching=True, kv_blocks=FEW_BLOCKS)
ACCEPTED = EngineSetup(speculation="accepted")
MIXED = EngineSetup(speculation="mixed", prefix_caching=True, kv_blocks=FEW_BLOCKS)

_QUICK = (
    PLAIN,
    SYNC,
    ACCEPTED,
    MIXED,
    EngineSetup(speculation="rejected", drafts=2, scheduling="sync"),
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


def those(
    keep: Callable[[EngineSetup], object] = bool, quick: tuple[EngineSetup, ...] = _QUICK
) -> Setups:
    return lambda gpu, tier: list(filter(keep, _QUICK + _FULL if tier == "full" else quick))


ALL = those()
CORE = those(quick=(PLAIN, SYNC, MIXED))


def both_ways(setup: EngineSetup) -> list[EngineSetup]:
    """A stepped engine shows the cause. An unmodified AsyncLLM shows that users can meet it."""
    return [setup, replace(setup, driver="async_llm")]


def servers(gpu: GpuTarget, tier: str) -> list[EngineSetup]:
    """Lists server set-ups, with two ranks where possible. Faults are injected into the first."""
    ranks = 2 if gpu == CPU_PLATFORM or gpu.count > 1 else 1
    base = EngineSetup(
        speculation="eagle",
        drafts=1,
        token_budget=512,
        max_requests=64,
        prefix_caching=True,
        tensor_parallel=ranks,
    )
    found = [base, replace(base, cuda_graphs=True), replace(base, cuda_graphs=True, fp8=True)]
    if tier == "full":
        found += [replace(base, fp8=True), replace(base, scheduling="sync", tensor_parallel=1)]
    return found


_DRAFTERS = {None: None, "ngram": "ngram", "draft_model": "mixed", "eagle": "eagle", "mtp": "mtp"}


def of_deployment(
    gpu: GpuTarget, tier: str, deployment: Deployment
) -> dict[str, EngineSetup | NotChecked]:
    """Scales a deployment down to the tiny model, and keeps whether a prompt can span steps."""
    settings = deployment.settings
    if "async_scheduling" not in settings:
        return {"deployment": NotChecked("the deployment's scheduling was not resolved")}
    method, drafts = settings["speculation"], settings["speculative_tokens"]
    drafter = "mtp" if method and method.endswith("mtp") else method
    is_chunked = (
        settings["chunked_prefill"]
        and settings["max_num_batched_tokens"] < settings["max_model_len"]
    )
    runner = deployment.variables.get("VLLM_USE_V2_MODEL_RUNNER")
    setup = EngineSetup(
        scheduling="async" if settings["async_scheduling"] else "sync",
        speculation=_DRAFTERS.get(drafter),
        drafts=drafts or EngineSetup.drafts,
        token_budget=max(16, 4 * (drafts + 1)) if is_chunked else EngineSetup.max_model_len,
        max_requests=min(settings["max_num_seqs"], EngineSetup.max_requests),
        prefix_caching=settings["prefix_caching"],
        runner={"0": "v1", "1": "v2"}.get(runner),
    )
    if drafter in _DRAFTERS:
        return {"deployment": setup}
    gap = NotChecked(f"the deployment speculates by {method}, for which there is no tiny model")
    return {"deployment": setup, "speculation": gap}
