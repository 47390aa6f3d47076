"""Routes tokens and runs their experts, in plain fp32 torch."""

from __future__ import annotations

import torch
from torch.nn.functional import silu

from pytest_vllm_guard.kernels.moe import CHOSEN_GROUPS, GROUPS, MoeCase


def route(case: MoeCase, logits: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Returns each token's weight for every expert. Those of the chosen ones add up to 1.

    In groups, as in DeepSeek-V3, the bias counts for the choice and not for the weight.
    """
    scores = ranking = logits.softmax(-1)
    if case.is_grouped:
        scores = logits.sigmoid()
        by_group = (scores + bias).view(len(logits), GROUPS, -1)
        merits = by_group.topk(2).values.sum(-1)
        is_out = merits < merits.topk(CHOSEN_GROUPS).values[:, -1:]
        ranking = by_group.masked_fill(is_out[..., None], -torch.inf).flatten(1)
    chosen = ranking.topk(case.top_k).indices
    weights = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
    return weights / weights.sum(-1, keepdim=True)


def mix(
    case: MoeCase, hidden: torch.Tensor, weights: torch.Tensor, up: torch.Tensor, down: torch.Tensor
) -> torch.Tensor:
    """Returns the share of the case's own rank."""
    output = torch.zeros(hidden.shape)
    for local, expert in enumerate(case.own_experts):
        if len(tokens := weights[:, expert].nonzero()[:, 0]):
            gate, value = (hidden[tokens].float() @ up[local].float().T).chunk(2, -1)
            output[tokens] += weights[tokens, expert, None] * (
                silu(gate) * value @ down[local].float().T
            )
    return output
