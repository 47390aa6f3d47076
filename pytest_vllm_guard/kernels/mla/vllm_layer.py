"""Builds one real MLA layer of vLLM's, with vLLM's own configuration."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import ColumnParallelLinear

from pytest_vllm_guard import seams
from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.attention.inputs import Inputs
from pytest_vllm_guard.kernels.attention.vllm_config import LayerSettings, configure, settings_for
from pytest_vllm_guard.kernels.attention.vllm_layer import (
    KEY_FACTOR,
    LAYER_NAME,
    Layer,
    cache_format,
    explaining_declines,
    set_scale,
)
from pytest_vllm_guard.kernels.gpu import Gpu
from pytest_vllm_guard.kernels.mla import LATENT_SIZE, ROPE_SIZE, MlaCase
from pytest_vllm_guard.kernels.tensors import draw
from pytest_vllm_guard.kernels.vllm_server import become_the_only_rank, default_dtype
from pytest_vllm_guard.seams.signatures import call_with_known


def layer_for(case: MlaCase, gpu: Gpu) -> Layer:
    settings = dataclasses.replace(settings_for(Inputs(case.paging, gpu)), backend=case.backend)
    if case.max_model_len:  # the workspace that holds a prefill's context depends on these
        limits = {"context_length": case.max_model_len, "most_requests": len(case.kv_lens)}
        settings = dataclasses.replace(settings, **limits)  # type: ignore[arg-type]
    return _build(settings, case.key_size, case.value_size, gpu.device)


@functools.lru_cache(maxsize=1)
def _build(settings: LayerSettings, key_size: int, value_size: int, device: torch.device) -> Layer:
    if not (attention := seams.find("kernels.mla")):
        raise NotChecked("this vLLM has no layer of its own for MLA")
    sizes: dict[str, Any] = {
        "q_lora_rank": None,
        "kv_lora_rank": LATENT_SIZE,
        "qk_nope_head_dim": key_size,
        "qk_rope_head_dim": ROPE_SIZE,
        "v_head_dim": value_size,
    }
    model = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", **sizes}
    with explaining_declines(settings.backend):
        config, variables = configure(settings, model | {"head_dim": ROPE_SIZE})
    heads = settings.query_heads
    with changed_variables(variables), set_current_vllm_config(config):
        become_the_only_rank(device)
        shape = (heads * (key_size + value_size), LATENT_SIZE)
        weight = draw("projection", *shape, dtype=settings.dtype, scale=LATENT_SIZE**-0.5)
        with default_dtype(settings.dtype), device, explaining_declines(settings.backend):
            projection = ColumnParallelLinear(*reversed(shape), bias=False)
            projection.weight.data.copy_(weight)
            module = attention(
                num_heads=heads,
                scale=(key_size + ROPE_SIZE) ** -0.5,
                kv_b_proj=projection,
                cache_config=config.cache_config,
                prefix=LAYER_NAME,
                **sizes,
            )
        call_with_known(module.process_weights_after_loading, "act_dtype", act_dtype=settings.dtype)
        if settings.fp8_cache:
            set_scale(module, "_k_scale", 1 / KEY_FACTOR)
        return Layer(settings, variables, config, module, *cache_format(module, config))
