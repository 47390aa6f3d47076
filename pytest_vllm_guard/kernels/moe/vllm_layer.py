"""Builds the layer of experts that a server has, and describes one that a model has built."""

from __future__ import annotations

import contextlib
import enum
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes import model_configs
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.kernels.moe import MoeCase
from pytest_vllm_guard.kernels.moe.description import (
    ACTIVATIONS,
    SCORINGS,
    ExpertLayer,
    Router,
)
from pytest_vllm_guard.kernels.vllm_server import (
    become_the_only_rank,
    default_dtype,
    engine_config,
)
from pytest_vllm_guard.seams.signatures import call_with_known

_CONTEXT = 1024
_PLAIN = {"config": model_configs.LLAMA, "options": {"moe_backend": "triton"}}


@dataclass(frozen=True)
class Layer:
    config: Any
    module: Any
    holder: Any
    """This part of the module has the weights. In older releases it is the module itself."""

    @contextlib.contextmanager
    def current(self, tokens: int) -> Iterator[None]:
        step = set_forward_context(None, self.config, num_tokens=tokens)
        with set_current_vllm_config(self.config), step:
            yield

    def finish_loading(self, dtype: torch.dtype) -> None:
        with set_current_vllm_config(self.config), default_dtype(dtype):
            self.holder.quant_method.process_weights_after_loading(self.holder)


def holders_in(model: Any) -> list[Any]:
    def is_holder(module: Any) -> bool:
        method = type(getattr(module, "quant_method", None))
        return any("MoEMethod" in each.__name__ for each in method.__mro__)

    return [each for each in model.modules() if is_holder(each) and hasattr(each, "top_k")]


@functools.lru_cache(maxsize=1)
def _configure(text: str, dtype: torch.dtype, tokens: int) -> Any:
    setting = json.loads(text) or _PLAIN
    return engine_config(
        setting["config"],
        dtype,
        hf_quant_config=setting.get("hf_quant_config"),
        max_model_len=_CONTEXT,
        max_num_batched_tokens=tokens,
        enforce_eager=True,
        **setting["options"],
    )


def build(case: MoeCase, dtype: torch.dtype, device: torch.device, **routing: Any) -> Layer:
    """`routing` has the router's tensors, or a function in its place."""
    recipe, router = case.recipe, case.recipe.router
    config = _configure(recipe.setting, dtype, case.tokens)
    vars(config.parallel_config)["enable_expert_parallel"] = case.ranks > 1
    unusual = {
        "routed_scaling_factor": router.scale if router.scale != 1 else None,
        "router_logits_dtype": torch.float32 if case.layer and router.has_wide_logits else None,
        "swiglu_limit": recipe.limit,
        "has_bias": recipe.has_biases or None,
        "num_expert_group": router.groups or None,
        "topk_group": router.chosen_groups or None,
    }
    # Each layer of a configuration needs a name of its own.
    config.compilation_config.static_forward_context.clear()
    getattr(config.compilation_config, "static_all_moe_layers", []).clear()
    with set_current_vllm_config(config):
        become_the_only_rank(device)
        last_rank = seams.replace("kernels.experts_rank", lambda: case.ranks - 1)
        with last_rank, default_dtype(dtype), device:
            module = call_with_known(
                seams.get("kernels.experts"),
                num_experts=case.experts,
                top_k=case.top_k,
                hidden_size=case.hidden_size,
                intermediate_size=case.expert_size,
                renormalize=router.renormalises,
                use_grouped_topk=router.groups > 0,
                scoring_func=router.scoring,
                activation=recipe.activation,
                quant_config=config.quant_config,
                tp_size=case.ranks,
                prefix=recipe.prefix,
                **{name: each for name, each in (unusual | routing).items() if each is not None},
            )
    (holder,) = holders_in(module)
    if recipe.backend not in ("", chosen := backend_of(holder)):
        raise NotChecked(
            f"the deployment's experts run on {recipe.backend}, but vLLM chooses {chosen} for "
            "one rank with these sizes"
        )
    return Layer(config, module, holder)


def backend_of(holder: Any) -> str:
    """Once ranks exchange tokens, a method is wrapped in another."""
    method = getattr(holder.quant_method, "old_quant_method", holder.quant_method)
    choices = (each for name, each in vars(method).items() if name.endswith("backend"))
    names = [each.name for each in choices if isinstance(each, enum.Enum)]
    return " with ".join([type(method).__name__, *names[:1]])


def describe(holder: Any) -> ExpertLayer:
    """The result lacks the model's setting."""
    sizes, parallel = holder.moe_config, holder.moe_config.moe_parallel_config
    activation = str(getattr(holder.activation, "value", holder.activation))
    router = Router(
        holder.scoring_func,
        bool(holder.renormalize),
        holder.num_expert_group if holder.use_grouped_topk else 0,
        holder.topk_group if holder.use_grouped_topk else 0,
        has_bias=holder.e_score_correction_bias is not None,
        is_hashed=getattr(sizes, "has_hash_routing", False) or _has_table(holder),
        scale=float(getattr(holder, "routed_scaling_factor", None) or 1),
        has_wide_logits=getattr(sizes, "router_logits_dtype", None) == torch.float32,
    )
    has_own_slope = any(getattr(holder, f"swiglu_{each}", None) for each in ("alpha", "beta"))
    lacks = {
        "a routing function of the model's own": holder.custom_routing_function,
        f"{router.scoring} scores": router.scoring not in SCORINGS,
        f"the activation {activation}": activation not in ACTIVATIONS or has_own_slope,
        "weights that apply before the experts": holder.apply_router_weight_on_input,
        "redundant or unevenly divided experts": holder.global_num_experts % parallel.ep_size
        or holder.global_num_experts != getattr(sizes, "num_logical_experts", sizes.num_experts),
    }
    inner = getattr(sizes, "intermediate_size_per_partition_unpadded", None)
    return ExpertLayer(
        backend_of(holder),
        holder.global_num_experts,
        holder.top_k,
        getattr(sizes, "hidden_dim_unpadded", None) or sizes.hidden_dim,
        inner or holder.intermediate_size_per_partition,
        parallel.ep_size,
        router,
        activation,
        getattr(holder, "swiglu_limit", None) or None,
        bool(getattr(sizes, "has_bias", False)),
        exchanges_tokens=parallel.dp_size > 1 or bool(getattr(sizes, "is_sequence_parallel", 0)),
        gap=next((name for name, applies in lacks.items() if applies), ""),
        prefix=holder.layer_name,
    )


def _has_table(holder: Any) -> bool:
    return getattr(holder, "hash_indices_table", None) is not None
