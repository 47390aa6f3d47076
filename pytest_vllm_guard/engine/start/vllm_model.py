"""Builds one rank's share of vLLM's own model, with shapes and no weights."""

from __future__ import annotations

import copy
import functools
import re
from dataclasses import replace
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
from vllm.platforms import current_platform

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.judgements import Deployment, LayerKind
from pytest_vllm_guard.engine.start.memory import Share
from pytest_vllm_guard.kernels import sparse_mla
from pytest_vllm_guard.kernels.attention.vllm_layer import (
    cache_description,
    resolve_layout,
)
from pytest_vllm_guard.kernels.mla import LATENT_SIZE, MLA_BACKENDS, ROPE_SIZE
from pytest_vllm_guard.kernels.vllm_server import default_dtype
from pytest_vllm_guard.seams.signatures import call_with_known
from pytest_vllm_guard.simulator.ranks.cluster import join_absent_ranks

_SINKS = "attention with sinks"


def takes_streams(config: Any) -> bool:
    """A server streams input only through /v1/realtime, which few models have."""
    model_class, _ = get_model_architecture(config.model_config)
    return bool(getattr(model_class, "supports_realtime", False))


def build_stages(config: Any) -> tuple[list[Share], torch.nn.ModuleList]:
    """Returns what one GPU of each pipeline stage holds, and those parts of the model."""
    stages, models = [], torch.nn.ModuleList()
    with set_current_vllm_config(config):
        _lay_out_groups(config.parallel_config)
        pipeline = parallel_state.get_pp_group()
        for index, rank in enumerate(pipeline.ranks):
            pipeline.rank, pipeline.rank_in_group = rank, index
            earlier = len(attention_layers(config))
            with default_dtype(config.model_config.dtype), torch.device("meta"):
                model = initialize_model(config)
            cache = functools.partial(_kv_bytes, config, attention_layers(config)[earlier:])
            methods = (type(getattr(each, "quant_method", None)) for each in model.modules())
            has_fp4 = any("fp4" in each.__name__.lower() for each in methods)
            stages.append(Share(_weight_bytes(model, config), cache, has_fp4))
            models.append(model)
    return stages, models


def build_drafter(config: Any) -> Any:
    """Call it after `build_stages`, since a drafter lives on the last stage."""
    speculation, options = config.speculative_config, {}
    if override := getattr(speculation, "apply_draft_overrides", None):
        config = override(config)
    elif hasattr(speculation, "attention_backend"):
        attention = replace(config.attention_config, backend=speculation.attention_backend)
        config = _changed(config, attention_config=attention)
    if speculation.method == "draft_model":
        options = {"prefix": "draft_model"}
        config = _changed(config, model_config=speculation.draft_model_config, quant_config=None)
    dtype = config.model_config.dtype
    with set_current_vllm_config(config), default_dtype(dtype), torch.device("meta"):
        return initialize_model(config, model_config=speculation.draft_model_config, **options)


def _changed(config: Any, **parts: Any) -> Any:
    changed = copy.copy(config)
    vars(changed).update(parts)
    return changed


def _lay_out_groups(parallel: Any) -> None:
    """vLLM makes its own process groups, as it would if the other ranks were there."""
    if getattr(parallel, "enable_elastic_ep", False):
        raise NotChecked("elastic expert parallelism needs its other ranks")
    join_absent_ranks(parallel.world_size * parallel.data_parallel_size)
    call_with_known(
        parallel_state.initialize_model_parallel,
        "prefill_context_model_parallel_size",
        tensor_model_parallel_size=parallel.tensor_parallel_size,
        pipeline_model_parallel_size=parallel.pipeline_parallel_size,
        prefill_context_model_parallel_size=getattr(parallel, "prefill_context_parallel_size", 1),
        decode_context_model_parallel_size=parallel.decode_context_parallel_size,
    )


def _weight_bytes(model: Any, config: Any) -> int:
    described = getattr(config.model_config.hf_config, "quantization_config", None)
    shrinks_on_loading = config.model_config.quantization == "fp8" and not described
    sizes = {}
    for module in model.modules():
        is_quantised = "Fp8" in type(getattr(module, "quant_method", None)).__name__
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            shrinks = shrinks_on_loading and is_quantised and tensor.dim() > 1
            sizes[id(tensor)] = tensor.numel() * (1 if shrinks else tensor.element_size())
    return sum(sizes.values())


def attention_layers(config: Any) -> list[Any]:
    """Lists the attention layers, including those that keep a state instead, such as Mamba's."""
    built = config.compilation_config.static_forward_context.values()
    return [layer for layer in built if isinstance(layer, AttentionLayerBase)]


def choose_the_cache(config: Any) -> None:
    """Does what an engine does once the layers have chosen their backends."""
    layers = attention_layers(config)
    with set_current_vllm_config(config):
        if seams.find("start.block_size"):
            current_platform.update_block_size_for_backend(config)
        backends = list(dict.fromkeys(layer.get_attn_backend() for layer in layers))
        resolve_layout(config, backends, _cache_descriptions(config, layers))


def cache_settings(config: Any, layers: list[Any]) -> dict[str, Any]:
    resolved = seams.find("start.resolved_layout")
    with set_current_vllm_config(config):
        name = resolved(config.cache_config).name if resolved else seams.get("start.layout")()
        return {
            "trtllm_attention": any(map(_may_use_trtllm, layers)),
            "block_size": config.cache_config.block_size,
            # Newer releases name the layer and block axes too.
            "kv_cache_layout": "NHD" if name.find("N") < name.find("H") else "HND",
        }


def _may_use_trtllm(layer: Any) -> bool:
    if _kind_of(layer).backend != "FLASHINFER":
        return False
    if can_use := seams.find("start.can_use_trtllm"):
        return bool(can_use(layer.num_heads, layer.num_kv_heads))
    supported = seams.get("start.supports_trtllm")()
    return bool(supported[0] if isinstance(supported, tuple) else supported)


def layer_kinds(layers: list[Any], model_config: Any) -> list[LayerKind]:
    kinds = (_sparse_kind(layer, model_config) or _kind_of(layer) for layer in layers)
    return list(dict.fromkeys(kinds))


def _sparse_kind(layer: Any, model_config: Any) -> LayerKind | None:
    model = model_config.hf_text_config
    design = sparse_mla.design_of(model)
    if design is None:
        return None
    if not (heads := getattr(layer, "n_local_heads", None) or getattr(layer, "num_heads", None)):
        return LayerKind("caches of sparse MLA", backend_name(layer), form="part")
    compression = getattr(layer, "compress_ratio", 1)
    return LayerKind(
        f"sparse MLA compressed by {compression}" if compression > 1 else "sparse MLA",
        backend_name(layer),
        query_heads=heads,
        kv_heads=1,
        head_size=getattr(layer, "head_size", None) or layer.head_dim,
        form=design,
        top_k=model.index_topk,
        index_heads=model.index_n_heads,
        compression=compression,
    )


def note_layers(found: Deployment, kinds: list[LayerKind]) -> None:
    found.layers = kinds
    found.settings["backend"] = ", ".join(sorted({kind.backend for kind in kinds}))
    if special := dict.fromkeys(kind.name for kind in kinds if not kind.can_be_swept):
        found.notes.append(f"No sweep checks the kernels of: {', '.join(special)}.")


def backend_name(layer: Any) -> str:
    backend = layer.get_attn_backend()
    try:
        return str(backend.get_name().removesuffix("_VLLM_V1"))
    except NotImplementedError:
        return str(backend.__name__)


def _kind_of(layer: Any) -> LayerKind:
    name, impl = backend_name(layer), getattr(layer, "impl", None)
    if impl is None:
        return LayerKind(f"{type(layer).__name__} layers", name, **_recurrent_form(layer))
    window = getattr(layer, "sliding_window", None)
    extras = {
        "MLA": "MLA" in name or "MLA" in type(layer).__name__,
        type(layer).__name__: type(layer).__name__ != "Attention",
        f"{getattr(layer, 'attn_type', '')} attention": getattr(layer, "attn_type", "")
        != "decoder",
        _SINKS: getattr(impl, "sinks", None) is not None,
        "attention with ALiBi": getattr(impl, "alibi_slopes", None) is not None,
        "attention with narrower values": getattr(layer, "head_size_v", layer.head_size)
        != layer.head_size,
    }
    special = [label for label, applies in extras.items() if applies]
    usual = "sliding-window attention" if window else "full attention"
    return LayerKind(
        special[0] if special else usual,
        name,
        is_plain=not special,
        query_heads=layer.num_heads,
        kv_heads=layer.num_kv_heads,
        head_size=layer.head_size,
        window=window - 1 if window else None,
        soft_cap=getattr(impl, "logits_soft_cap", None) or None,
        has_only_sinks=special == [_SINKS],
        **_latent_form(layer, name),
    )


def _latent_form(layer: Any, backend: str) -> dict[str, Any]:
    sizes = tuple(getattr(layer, name, None) for name in ("kv_lora_rank", "qk_rope_head_dim"))
    is_usual = sizes == (LATENT_SIZE, ROPE_SIZE) and not getattr(layer, "sliding_window", None)
    if not (is_usual and backend in MLA_BACKENDS):
        return {}
    return {"form": "mla", "key_size": layer.qk_nope_head_dim, "value_size": layer.v_head_dim}


def _recurrent_form(layer: Any) -> dict[str, Any]:
    name = type(layer).__name__
    if name == "MambaMixer2":
        form = "mamba2"
        sizes = (layer.num_heads, layer.n_groups, layer.ssm_state_size, layer.head_dim)
    elif re.fullmatch(r"(Qwen\w*)?GatedDeltaNet(Attention)?", name):
        is_interleaved = getattr(layer, "gqa_interleaved_layout", name.startswith("Qwen3Next"))
        form = "gdn_interleaved" if is_interleaved else "gdn"
        sizes = (layer.num_v_heads, layer.num_k_heads, layer.head_k_dim, layer.head_v_dim)
    else:
        return {}
    return {
        "form": form,
        "query_heads": sizes[0] // layer.tp_size,
        "kv_heads": max(1, sizes[1] // layer.tp_size),
        "key_size": sizes[2],
        "value_size": sizes[3],
    }


def _cache_descriptions(config: Any, layers: list[Any]) -> list[Any]:
    owners = (each for each in layers if not getattr(each, "kv_sharing_target_layer_name", None))
    return [found for layer in owners if (found := cache_description(layer, config))]


def _kv_bytes(config: Any, layers: list[Any], length: int) -> int:
    """Returns the KV cache that one request of this length needs, by vLLM's own cache specs."""
    model = config.model_config
    original, model.max_model_len = model.max_model_len, length
    try:
        with set_current_vllm_config(config):
            described = _cache_descriptions(config, layers)
            return sum(each.max_memory_usage_bytes(config) for each in described)
    finally:
        model.max_model_len = original


def memory_unknowns(config: Any, stages: list[Share], speculation: str | None) -> list[str]:
    images = config.model_config.multimodal_config
    is_there = {
        "the padding that its 4-bit weights get on loading": any(each.has_fp4 for each in stages),
        "its encoder's activations": images and not getattr(images, "language_model_only", False),
        "its LoRA adapters": config.lora_config,
        "the weights and cache of its drafter": speculation and "ngram" not in speculation,
    }
    return [name for name, found in is_there.items() if found]


def memory_settings(config: Any) -> dict[str, Any]:
    model, cache = config.model_config, config.cache_config
    offload = getattr(getattr(config, "offload_config", None), "uva", cache)
    return {
        "model_limit": model.get_and_verify_max_len(None),
        "hidden_size": model.get_hidden_size(),
        "vocabulary": model.get_vocab_size(),
        "offloaded_gib": getattr(offload, "cpu_offload_gb", 0),
        "fixed_kv_bytes": getattr(cache, "kv_cache_memory_bytes", None),
        "fits_its_length": getattr(model, "original_max_model_len", None) == -1,
    }
