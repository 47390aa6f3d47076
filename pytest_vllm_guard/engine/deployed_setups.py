"""Gives the engine suite the set-ups that stand for a deployment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pytest_vllm_guard.datatypes.engines import EngineSetup, Speculation
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.hardware.gpus import GpuTarget

FEW_BLOCKS = 10
"""This leaves room for one request of the longest length, and little more."""

FOR_LONG_BLOCKS: dict[str, Any] = {
    "prefix_caching": True,
    "token_budget": 320,
    "max_model_len": 512,
}
"""A recurrent state is cached only at the end of a block, and such a model's blocks are long."""

_Drafters = Mapping[str | None, Speculation]

_DRAFTERS: _Drafters = {
    None: None,
    "ngram": "ngram",
    "draft_model": "mixed",
    "eagle": "eagle",
    "mtp": "mtp",
}
_DRAFTERS_OF_MINIATURES: _Drafters = {**_DRAFTERS, "eagle3": "eagle"}
_USUAL_BLOCK = 32


def of_deployment(
    gpu: GpuTarget, tier: str, deployment: Deployment
) -> dict[str, EngineSetup | NotChecked]:
    """Gives a deployment's scheduling to the tiny model, and to its own model's miniature."""
    settings, drafters = deployment.settings, _DRAFTERS
    if "async_scheduling" not in settings:
        return {"deployment": NotChecked("the deployment's scheduling was not resolved")}
    found: dict[str, EngineSetup | NotChecked] = {"deployment": _scaled_down(deployment, drafters)}
    if deployment.model_key:  # a model that generates no text has no scenario
        setup = _scaled_down(deployment, drafters := _DRAFTERS_OF_MINIATURES)
        setup = replace(setup, model="deployment", cuda_graphs=settings["cuda_graphs"] != "NONE")
        has_long_blocks = setup.prefix_caching and settings.get("block_size", 0) > _USUAL_BLOCK
        found["miniature"] = replace(setup, **FOR_LONG_BLOCKS) if has_long_blocks else setup
    if (method := _method_of(deployment)) not in drafters:
        gap = f"the deployment speculates by {method}, for which there is no small drafter"
        found["speculation"] = NotChecked(gap)
    return found


def _method_of(deployment: Deployment) -> str | None:
    method: str | None = deployment.settings["speculation"]
    return "mtp" if method and method.endswith("mtp") else method


def _scaled_down(deployment: Deployment, drafters: _Drafters) -> EngineSetup:
    """It keeps whether a prompt can span steps."""
    settings, drafts = deployment.settings, deployment.settings["speculative_tokens"]
    is_chunked = (
        settings["chunked_prefill"]
        and settings["max_num_batched_tokens"] < settings["max_model_len"]
    )
    runners: dict[str | None, Any] = {"0": "v1", "1": "v2"}
    return EngineSetup(
        scheduling="async" if settings["async_scheduling"] else "sync",
        speculation=drafters.get(_method_of(deployment)),
        drafts=drafts or EngineSetup.drafts,
        token_budget=max(16, 4 * (drafts + 1)) if is_chunked else EngineSetup.max_model_len,
        max_requests=min(settings["max_num_seqs"], EngineSetup.max_requests),
        prefix_caching=settings["prefix_caching"],
        runner=runners.get(deployment.variables.get("VLLM_USE_V2_MODEL_RUNNER")),
    )
