"""Routes tokens and runs their experts, in plain fp32 torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import gelu, silu, softplus

from pytest_vllm_guard.kernels.moe import MoeCase
from pytest_vllm_guard.kernels.moe.description import ExpertLayer, Router

_SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}
_GATES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": lambda gate: gelu(gate, approximate="tanh"),
}
_OPENAIS_SLOPE, _OPENAIS_LIMIT = 1.702, 7.0


class Expert(NamedTuple):
    up: torch.Tensor
    down: torch.Tensor
    up_bias: torch.Tensor
    down_bias: torch.Tensor


def choose(
    router: Router, top_k: int, logits: torch.Tensor, bias: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each token's experts, and its narrowest choice as a share of the scores at stake."""
    ranking = _SCORES[router.scoring](logits) + bias * router.has_bias
    margins = torch.ones(len(logits))
    if router.groups > router.chosen_groups:
        by_group = ranking.view(len(logits), router.groups, -1)
        merits = by_group.topk(2 if router.has_bias else 1).values.sum(-1)
        is_out = merits < merits.topk(router.chosen_groups).values[:, -1:]
        ranking = by_group.masked_fill(is_out[..., None], -torch.inf).flatten(1)
        margins = _margins(merits, router.chosen_groups)
    return ranking.topk(top_k).indices, margins.minimum(_margins(ranking, top_k))


def _margins(scores: torch.Tensor, kept: int) -> torch.Tensor:
    last, next_ = scores.topk(min(kept + 1, scores.shape[1])).values[:, [kept - 1, -1]].T
    return (last - next_) / last.abs() if kept < scores.shape[1] else torch.ones_like(last)


def weigh(router: Router, logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """Returns each token's weight for every expert."""
    scores = _SCORES[router.scoring](logits)
    weights = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
    return router.scale * weights / (weights.sum(-1, keepdim=True) if router.renormalises else 1)


def mix(
    case: MoeCase, hidden: torch.Tensor, weights: torch.Tensor, experts: dict[int, Expert]
) -> torch.Tensor:
    """Returns the share of the case's own rank."""
    output = torch.zeros(hidden.shape)
    for number, expert in experts.items():
        if len(tokens := weights[:, number].nonzero()[:, 0]):
            inner = _activate(case.recipe, hidden[tokens].float() @ expert.up.T + expert.up_bias)
            own = inner @ expert.down.T + expert.down_bias
            output[tokens] += weights[tokens, number, None] * own
    return output


def _activate(layer: ExpertLayer, both: torch.Tensor) -> torch.Tensor:
    if layer.activation == "swigluoai":
        gate = both[:, 0::2].clamp(max=_OPENAIS_LIMIT)
        value = both[:, 1::2].clamp(-_OPENAIS_LIMIT, _OPENAIS_LIMIT)
        return gate * (_OPENAIS_SLOPE * gate).sigmoid() * (value + 1)
    gate, value = both.chunk(2, -1)
    if layer.limit:
        gate, value = gate.clamp(max=layer.limit), value.clamp(-layer.limit, layer.limit)
    return _GATES[layer.activation](gate) * value
