"""Turns a resolved deployment's sampler, experts and drafter into cases, named by their role."""

from __future__ import annotations

import functools
from dataclasses import replace

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.kernels.moe import MoeCase
from pytest_vllm_guard.kernels.moe.description import ExpertLayer
from pytest_vllm_guard.kernels.sampling import SamplingCase

from .deployment_sweeps import DATA_TYPES, Cases, steps

_FEW, _ENOUGH_FOR_ODDS, _SMALL_VOCABULARY = 3, 256, 1001
_NARROW_HIDDEN, _NARROW_EXPERT = 512, 256


def sampler(gpu: GpuTarget, tier: str, deployment: Deployment) -> Cases:
    if not (found := deployment.sampling):
        return {}
    settings = deployment.settings
    cases: Cases = {}
    for drafts in dict.fromkeys((0, settings["speculative_tokens"])):
        most = min(settings["max_num_seqs"], settings["max_num_batched_tokens"] // (1 + drafts))
        make = functools.partial(
            SamplingCase, "rejection" if drafts else "runner", drafts=drafts, runner=found.runner
        )
        few, size = min(most, _FEW), found.vocabulary
        filtered = functools.partial(make, top_k=min(4, size), top_p=0.95, temperature=0.7)
        own = {
            "greedy": make(few, size, greedy=True),
            "random": make(few, size, temperature=0.7),
            "odds": make(min(most, _ENOUGH_FOR_ODDS), _SMALL_VOCABULARY, temperature=0.7),
            "filtered": filtered(1, size, seeded=True),
            "most_requests": filtered(most, size, seeded=True),
        }
        if tier == "full":  # without a seed, vLLM may take FlashInfer's, which is slow to compile
            own |= {"unseeded": filtered(1, size), "most_unseeded": filtered(most, size)}
        cases |= {f"drafts-{role}" if drafts else role: case for role, case in own.items()}
    if found.unusual:
        cases["unusual"] = NotChecked(f"the sampler has {found.unusual}, which no sweep covers")
    return cases


def experts(gpu: GpuTarget, tier: str, deployment: Deployment) -> Cases:
    cases: Cases = {}
    seen: list[str] = []
    for layer in deployment.experts:
        name = "hashed" if layer.router.is_hashed else "routed"
        own = _of_experts(layer, deployment)
        cases |= {f"{name}{seen.count(name) or ''}-{role}": case for role, case in own.items()}
        seen.append(name)
    return cases


def _of_experts(layer: ExpertLayer, deployment: Deployment) -> Cases:
    settings = deployment.settings
    gap = layer.gap or (
        "" if settings["dtype"] in DATA_TYPES else f"weights in {settings['dtype']}"
    )
    if gap:
        return {"layer": NotChecked(f"the deployment's experts have {gap}, which no sweep covers")}
    sizes = (layer.experts, layer.top_k, layer.hidden_size, layer.expert_size)
    real = MoeCase("model", 1, *sizes, DATA_TYPES[settings["dtype"]], layer.ranks, layer=layer)
    narrow = replace(
        real,
        hidden_size=min(layer.hidden_size, _NARROW_HIDDEN),
        expert_size=min(layer.expert_size, _NARROW_EXPERT),
    )
    # Under data parallelism, a rank's experts get the tokens of all.
    budget = settings["max_num_batched_tokens"] * settings["data_parallel_size"]
    decodes = min(budget, settings["max_num_seqs"] * (1 + settings["speculative_tokens"]))
    cases: Cases = {
        "narrow-one_token": narrow,
        "narrow-few_tokens": replace(narrow, tokens=min(budget, 7)),
        "narrow-crowded": replace(narrow, tokens=min(budget, 21), crowded=True),
        "one_token": real,
        "most_decodes": replace(real, tokens=decodes),
        "fullest_step": replace(real, tokens=budget),
    }
    if layer.exchanges_tokens:
        cases["exchange"] = NotChecked("its ranks exchange tokens, and a sweep has only one rank")
    return cases


def drafter(gpu: GpuTarget, tier: str, deployment: Deployment) -> Cases:
    """A kind of layer that the target has too is swept only there."""
    if not (found := deployment.drafting):
        return {}
    if found.gap:
        return {"unresolved": NotChecked(f"only a rehearsal builds this drafter: {found.gap}")}
    cache = {"kv_cache_dtype": found.kv_cache_dtype} if found.kv_cache_dtype else {}
    swept = [replace(each, prefix="", setting="") for each in deployment.experts]
    kinds = [each for each in found.layers if each.form != "part"]
    own = replace(
        deployment,
        settings=deployment.settings | cache,
        layers=[each for each in kinds if cache or each not in deployment.layers],
        experts=[e for e in found.experts if replace(e, prefix="", setting="") not in swept],
    )
    return (steps(gpu, tier, own) if own.layers else {}) | experts(gpu, tier, own)
