"""Builds one real recurrent layer of vLLM's, with weights under which its state lasts."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import CompilationConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.recurrent import CONVOLUTION_WIDTH, EPSILON, RecurrentCase
from pytest_vllm_guard.kernels.tensors import draw
from pytest_vllm_guard.kernels.vllm_server import become_the_only_rank, default_dtype, engine_config
from pytest_vllm_guard.seams.signatures import accepts, call_with_known

LAYER_NAME = "model.layers.0.mixer"
HIDDEN_SIZE = 256

_MOST_REQUESTS, _MOST_TOKENS, _LONGEST = 1024, 1 << 17, 1 << 18


@dataclass(frozen=True)
class Layer:
    config: Any
    module: Any
    weights: dict[str, torch.Tensor]
    """These are the parameters' values, in fp32 on the CPU."""

    def new_builder(self, device: torch.device) -> Any:
        builder = self.module.get_attn_backend().get_builder_cls()
        return builder(_state_spec(self.module, self.config), [LAYER_NAME], self.config, device)

    def new_states(self, slots: int, device: torch.device) -> list[torch.Tensor]:
        """Binds a cache to the layer in which, as in a server's, a page has a whole slot."""
        module, spec = self.module, _state_spec(self.module, self.config)
        pages = torch.empty(slots, spec.page_size_bytes, dtype=torch.int8, device=device)
        if hasattr(module, "bind_kv_cache"):
            module.bind_kv_cache(pages[:, None, None])
            return list(module.kv_cache)
        states, start = [], 0
        for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
            end = start + math.prod(shape) * dtype.itemsize
            states.append(pages[:, start:end].view(dtype).view(slots, *shape))
            start = end
        module.kv_cache = [states] if accepts(set_forward_context, "virtual_engine") else states
        return states


def _state_spec(module: Any, config: Any) -> Any:
    if hasattr(module, "get_kv_cache_config"):
        return module.get_kv_cache_config(config).spec
    return module.get_kv_cache_spec(config)


@functools.lru_cache(maxsize=1)
def layer_for(case: RecurrentCase, dtype: torch.dtype, device: torch.device) -> Layer:
    if not seams.find("kernels.state_description"):
        raise NotChecked("this vLLM's recurrent layers do not describe their state")
    config = engine_config(
        _mamba2_model(case) if case.layer == "mamba2" else _delta_net_model(case),
        dtype,
        case.drafts,
        max_model_len=_LONGEST,
        max_num_seqs=_MOST_REQUESTS,
        max_num_batched_tokens=_MOST_TOKENS,
        enable_prefix_caching=False,
        enforce_eager=not case.padding,
        # As in a compiled model, norms are torch's operations.
        compilation_config=CompilationConfig(
            custom_ops=["none"], cudagraph_mode="FULL_DECODE_ONLY"
        ),
        additional_config={"gdn_prefill_backend": "triton"} if case.backend == "triton" else {},
    )
    with set_current_vllm_config(config):
        become_the_only_rank(device)
        with default_dtype(dtype), device:
            module = _mamba2(case, config) if case.layer == "mamba2" else _delta_net(case, config)
        weights = {name: _fill(name, each.data) for name, each in module.named_parameters()}
        if start := seams.find("kernels.state_backend"):
            spec = _state_spec(module, config)
            group = SimpleNamespace(kv_cache_spec=spec, kv_cache_specs={LAYER_NAME: spec})
            start(config.mamba_config, SimpleNamespace(kv_cache_groups=[group]))
    return Layer(config, module, weights)


def _fill(name: str, parameter: torch.Tensor) -> torch.Tensor:
    """From head to head, the state forgets between a thirtieth and a three-hundredth a token."""
    drawn = draw(name, *parameter.shape, dtype=torch.float32)
    rates = torch.logspace(-1.5, -2.5, len(parameter))
    if name in ("A", "A_log"):
        drawn = -rates if name == "A" else rates.log()
    elif name == "norm.weight":
        drawn = 1 + drawn / 8
    elif parameter.dim() > 1:
        drawn /= math.sqrt(parameter.shape[-1])
    else:
        drawn /= 2
    parameter.copy_(drawn)
    return drawn.to(parameter.dtype).float()


def _delta_net(case: RecurrentCase, config: Any) -> Any:
    is_interleaved, model = case.layer == "gdn_interleaved", config.model_config.hf_config
    older = "kernels.interleaved_delta_net" if is_interleaved else "kernels.plain_delta_net"
    if layer := seams.find("kernels.delta_net"):
        options = {"gqa_interleaved_layout": is_interleaved}
        if not is_interleaved and (norm := seams.find("kernels.gated_norm")):
            options["fused_gdn_gated_rms_norm"] = norm
        module = layer(model, config, prefix=LAYER_NAME, **options)
    elif layer := seams.find(older):
        module = call_with_known(
            layer,
            *("vllm_config", "model_config", "cache_config", "speculative_config"),
            config=model,
            vllm_config=config,
            model_config=config.model_config,
            cache_config=config.cache_config,
            speculative_config=config.speculative_config,
            prefix=LAYER_NAME,
        )
    else:
        raise NotChecked("this vLLM has no gated delta net of this layout")
    if not hasattr(module, "in_proj_qkvz"):
        raise NotChecked("this vLLM's gated delta net has projections that we do not know")
    return module


def _mamba2(case: RecurrentCase, config: Any) -> Any:
    return seams.get("kernels.mamba2")(
        HIDDEN_SIZE,
        case.key_size,
        CONVOLUTION_WIDTH,
        case.value_heads * case.value_size,
        use_conv_bias=True,
        use_bias=False,
        n_groups=case.key_heads,
        num_heads=case.value_heads,
        head_dim=case.value_size,
        rms_norm_eps=EPSILON,
        model_config=config.model_config,
        cache_config=config.cache_config,
        prefix=LAYER_NAME,
    )


def _delta_net_model(case: RecurrentCase) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "num_hidden_layers": 4,
        "hidden_size": HIDDEN_SIZE,
        "max_position_embeddings": _LONGEST,
        "rms_norm_eps": EPSILON,
        "linear_conv_kernel_dim": CONVOLUTION_WIDTH,
        "linear_num_key_heads": case.key_heads,
        "linear_num_value_heads": case.value_heads,
        "linear_key_head_dim": case.key_size,
        "linear_value_head_dim": case.value_size,
    }


def _mamba2_model(case: RecurrentCase) -> dict[str, Any]:
    width = case.value_heads * case.value_size
    return {
        "architectures": ["Mamba2ForCausalLM"],
        "model_type": "mamba2",
        "num_hidden_layers": 1,
        "hidden_size": width,
        "expand": 1,
        "max_position_embeddings": _LONGEST,
        "conv_kernel": CONVOLUTION_WIDTH,
        "n_groups": case.key_heads,
        "num_attention_heads": case.value_heads,
        "num_heads": case.value_heads,
        "state_size": case.key_size,
        "head_dim": case.value_size,
        "chunk_size": 128,
    }
