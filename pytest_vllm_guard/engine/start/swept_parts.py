"""Describes a deployment's sampler, experts and drafter, for its sweep."""

from __future__ import annotations

import json
import re
from dataclasses import fields, replace
from typing import Any

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.judgements import Drafting, Sampling
from pytest_vllm_guard.engine.start import vllm_model
from pytest_vllm_guard.formats.naming import renumbered
from pytest_vllm_guard.kernels.moe import vllm_layer
from pytest_vllm_guard.kernels.moe.description import ExpertLayer
from pytest_vllm_guard.kernels.vllm_server import runner_of

_OF_VERIFICATION = ("rejection_sample_method", "draft_sample_method")
_LAYER_NUMBER = re.compile(r"(?<=layers\.)\d+")


def sampling_of(config: Any) -> Sampling | None:
    if config.model_config.runner_type != "generate":
        return None
    speculation = config.speculative_config
    usual = {each.name: each.default for each in fields(speculation)} if speculation else {}
    unusual = [
        f"{name}={getattr(speculation, name)}"
        for name in _OF_VERIFICATION
        if name in usual
        and getattr(speculation, name) != getattr(usual[name], "default", usual[name])
    ]
    unusual += ["a watermark"] * bool(getattr(config, "watermark_config", None))
    return Sampling(config.model_config.get_vocab_size(), runner_of(config), " and ".join(unusual))


def has_a_drafting_model(config: Any) -> bool:
    speculation = config.speculative_config
    return bool(speculation) and speculation.draft_model_config not in (None, config.model_config)


def drafting_of(config: Any, layers: list[Any], model: Any) -> Drafting:
    """`layers` are its attention layers."""
    cache_dtype = getattr(config.speculative_config, "kv_cache_dtype", None)
    draft = config.speculative_config.draft_model_config
    is_inside = draft.model == config.model_config.model
    kinds = vllm_model.layer_kinds(layers, config.model_config if is_inside else draft)
    return Drafting(kinds, experts_of(model, config, is_drafter=True), cache_dtype)


def experts_of(model: Any, config: Any, is_drafter: bool = False) -> list[ExpertLayer]:
    """Describes the first layer of each kind."""
    kinds: dict[ExpertLayer, ExpertLayer] = {}
    for holder in vllm_layer.holders_in(model):
        try:
            found = vllm_layer.describe(holder)
        except AttributeError:
            found = ExpertLayer(gap=f"a {type(holder).__name__} that we cannot read")
        kinds.setdefault(replace(found, prefix=""), found)
    return [_with_setting(each, config, is_drafter) for each in kinds.values()]


def _with_setting(layer: ExpertLayer, config: Any, is_drafter: bool) -> ExpertLayer:
    """A format may list every module of the model, so only this layer's entries are kept."""
    from pytest_vllm_guard.engine.miniature.fitting import describe_model

    try:
        own, quantisation, drafter = describe_model(config)
    except NotChecked:
        return replace(layer, gap="no config.json")
    if is_drafter and drafter and drafter.config:
        own, quantisation = drafter.config, None
    number = _LAYER_NUMBER.search(layer.prefix)
    kept = [int(number[0])] if number else []
    own = {name: each for name, each in own.items() if name != "auto_map"}
    for part in ("quantization_config", "compression_config"):
        own |= {part: renumbered(own[part], kept)} if part in own else {}
    backend = getattr(config.speculative_config, "moe_backend", None) if is_drafter else None
    backend = backend or getattr(getattr(config, "kernel_config", None), "moe_backend", "auto")
    options = {"moe_backend": backend, "quantization": config.model_config.quantization}
    if "quantization_config" in own or quantisation:  # vLLM renames some as it reads them
        del options["quantization"]
    setting = {"config": own, "hf_quant_config": renumbered(quantisation, kept), "options": options}
    return replace(layer, prefix=_LAYER_NUMBER.sub("0", layer.prefix), setting=json.dumps(setting))
