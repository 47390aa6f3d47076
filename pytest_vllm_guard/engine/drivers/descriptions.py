"""Keeps what a miniature is made from, so that a test needs neither the model nor its command."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

import msgspec

from pytest_vllm_guard.core.cache import build_once, cache_root, fingerprint
from pytest_vllm_guard.datatypes import model_configs
from pytest_vllm_guard.datatypes.engines import EngineSetup
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.datatypes.model_configs import Config
from pytest_vllm_guard.engine.judgements import Deployment
from pytest_vllm_guard.engine.miniature.depth import LAYERS_FOR_EAGLE3

_FAMILIES = {
    "dense": model_configs.LLAMA,
    "moe": model_configs.MOE,
    "mla": model_configs.MLA,
    "hybrid": model_configs.HYBRID_GDN,
}
# These choose kernels or order requests, and name neither a file nor code.
_KEPT_OPTIONS = (
    *("dtype", "quantization", "kv_cache_dtype", "block_size", "model_impl"),
    *("attention_backend", "moe_backend", "linear_backend", "gdn_prefill_backend"),
    *("mamba_cache_mode", "mamba_cache_dtype", "mamba_ssm_cache_dtype", "disable_sliding_window"),
    *("scheduling_policy", "watermark", "async_scheduling_depth", "stream_interval"),
)
_SCALED_OPTIONS = {"long_prefill_token_threshold": 7, "kv_offloading_size": 0.05}
# Only the weights are rounded, which keeps the limits tight.
_FOUR_BITS = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
_FILE = "description.json"


@dataclass(frozen=True)
class Description:
    config: Config = field(default_factory=dict)
    hf_quant_config: Config | None = None
    method: str | None = None
    """This is how a model of its own drafts for it, if one does."""
    drafter: Config | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    takes_media: bool = False
    gap: str = ""
    has_adapters: bool = False
    shares_experts: bool = False


def keep(config: Any, options: argparse.Namespace) -> str:
    """Describes the model of vLLM's configuration in our cache, and returns the key."""
    from pytest_vllm_guard.engine.miniature.fitting import describe_model

    given = {name: getattr(options, name, None) for name in _KEPT_OPTIONS}
    given |= {name: value.name for name, value in given.items() if isinstance(value, Enum)}
    arguments = {
        name: value for name, value in given.items() if type(value) in (str, int, float, bool)
    }
    arguments |= {
        name: small for name, small in _SCALED_OPTIONS.items() if getattr(options, name, 0)
    }
    try:
        if config.model_config.is_encoder_decoder:
            raise NotChecked("a scenario needs a decoder that takes only text")
        own, quantisation, drafter = describe_model(config)
        method, its_config = (drafter.method, drafter.config) if drafter else (None, None)
        takes_media = bool(config.model_config.is_multimodal_model)
        found = Description(own, quantisation, method, its_config, arguments, takes_media)
        by_expert = bool(config.parallel_config.enable_expert_parallel)
        found = replace(found, has_adapters=bool(config.lora_config), shares_experts=by_expert)
    except NotChecked as reason:
        found = Description(gap=str(reason))
    content = msgspec.json.encode(found)

    def write(folder: Path) -> None:
        (folder / _FILE).write_bytes(content)

    build_once(_folder(key := fingerprint(content)), write)
    return key


def of(setup: EngineSetup, deployment: Deployment | None) -> Description:
    if setup.model == "deployment":
        return _kept(deployment.model_key if deployment else "")
    drafting: dict[str | None, tuple[str, Config | None]] = {
        "eagle": ("eagle3", model_configs.EAGLE3),
        "mtp": ("mtp", None),
    }
    config = _FAMILIES[setup.model] | {"num_hidden_layers": LAYERS_FOR_EAGLE3}
    config |= {"quantization_config": _FOUR_BITS} if setup.quantised else {}
    return Description(config, None, *drafting.get(setup.speculation, (None, None)))


def _kept(key: str) -> Description:
    path = cache_root() / _folder(key) / _FILE
    if not (key.isalnum() and path.is_file()):
        raise NotChecked(
            "a miniature needs a model that generates text, and its command line or a record "
            "from this machine in --guard-deployment"
        )
    found = msgspec.json.decode(path.read_bytes(), type=Description)
    if found.gap:
        raise NotChecked(found.gap)
    return found


def _folder(key: str) -> str:
    return f"models/described-{key}"
