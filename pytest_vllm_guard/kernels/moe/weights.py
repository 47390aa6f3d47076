"""Draws the experts' weights, and loads them as a checkpoint in the model's format has them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import torch

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.formats import quantise
from pytest_vllm_guard.kernels.moe import DISTINCT_EXPERTS, MoeCase
from pytest_vllm_guard.kernels.moe.reference import Expert
from pytest_vllm_guard.kernels.tensors import draw

_SHARDS = {"gate_proj": ("w13", "w1"), "up_proj": ("w13", "w3"), "down_proj": ("w2", "w2")}
_STACKS = {"gate_up_proj": "w13", "down_proj": "w2"}
# A model's loader renames these parts of a checkpoint.
_PARTS = {"": "weight", "blocks": "weight", "scales": "weight_scale", "scale": "weight_scale"}
_WITHIN_A_CLAMP = 5


@dataclass(frozen=True)
class Weights:
    stored: dict[str, torch.Tensor]
    """The names are those below the layer's own."""
    experts: dict[int, Expert]
    """The rank's own experts have these values, once they are quantised."""


def make(case: MoeCase, dtype: torch.dtype) -> Weights:
    layer, hidden, inner = case.recipe, case.hidden_size, case.expert_size
    gain = _WITHIN_A_CLAMP if layer.limit or layer.activation == "swigluoai" else 1

    def drawn(name: str, *shape: int, scale: float) -> torch.Tensor:
        return draw(name, DISTINCT_EXPERTS, *shape, dtype=dtype, scale=scale)

    tensors = {
        "gate_up_proj": drawn("up", 2 * inner, hidden, scale=gain * hidden**-0.5),
        "down_proj": drawn("down", hidden, inner, scale=inner**-0.5 / gain**2),
    }
    biases = {
        "gate_up_proj_bias": drawn("up bias", 2 * inner, scale=gain / 2 * layer.has_biases),
        "down_proj_bias": drawn("down bias", hidden, scale=0.2 * layer.has_biases),
    }
    named = {
        f"{layer.prefix}.{name}": each
        for name, each in (tensors | biases if layer.has_biases else tensors).items()
    }
    setting = json.loads(layer.setting)
    found = quantise(named, setting.get("config", {}), setting.get("hf_quant_config"))
    plain = [found.plain[f"{layer.prefix}.{name}"] for name in tensors]
    stacks = (each.float() for each in (*plain, *biases.values()))
    distinct = [Expert(*parts) for parts in zip(*stacks, strict=True)]
    return Weights(
        {name.removeprefix(f"{layer.prefix}."): each for name, each in found.tensors.items()},
        {number: distinct[number % DISTINCT_EXPERTS] for number in case.own_experts},
    )


def load(case: MoeCase, weights: Weights, holder: Any) -> None:
    """`holder` is vLLM's module that has the parameters."""
    if case.recipe.has_biases:
        _load_stacks(case, weights.stored, holder)
        return
    for name, tensor in _by_expert(weights.stored).items():
        distinct, projection, part = name.split(".")
        fused, shard = _SHARDS[projection]
        if part == "scale":  # such a scale is stored as its exponent
            part, tensor = _PARTS[part], tensor.to(torch.float8_e8m0fnu).view(torch.uint8)
        parameter = _parameter(holder, f"{fused}_{part}")
        # A rank keeps the scales of the inputs of other ranks' experts too.
        for number in range(case.experts) if "input" in part else case.own_experts:
            if number % DISTINCT_EXPERTS == int(distinct):
                where = f"{case.recipe.prefix}.{fused}_{part}"
                parameter.weight_loader(parameter, tensor, where, shard, number)


def _by_expert(stored: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if "down_proj" not in stored:
        return stored
    stacks = (*stored["gate_up_proj"].chunk(2, 1), stored["down_proj"])
    return {
        f"{number}.{projection}.weight": matrix
        for projection, stack in zip(_SHARDS, stacks, strict=True)
        for number, matrix in enumerate(stack)
    }


def _load_stacks(case: MoeCase, stored: dict[str, torch.Tensor], holder: Any) -> None:
    """A model's own loader copies these whole, into parameters that may be padded."""
    own = [number % DISTINCT_EXPERTS for number in case.own_experts]
    for stack, fused in _STACKS.items():
        for name in (each for each in stored if each.startswith(stack)):
            part = name.removeprefix(stack).lstrip("_")
            tensor = stored[name][own].flatten(2) if part == "blocks" else stored[name][own]
            parameter = _parameter(holder, f"{fused}_{_PARTS.get(part, part)}")
            parameter.data[tuple(map(slice, tensor.shape))] = tensor.to(parameter.device)


def _parameter(holder: Any, name: str) -> Any:
    if (found := getattr(holder, name, None)) is None:
        raise NotChecked(f"only the model's own loader knows where the experts' {name} goes")
    return found
