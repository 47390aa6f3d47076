"""Chooses each token's experts as the router of trtllm-gen's experts does."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.contracts.contract import require
from pytest_vllm_guard.simulator.contracts.multiplying import packed

_LEAST_SUM = 1e-20


def given_routes(topk_ids: Tensor | Sequence[Tensor], *shape: int) -> tuple[Tensor, Tensor]:
    """Unless the shares come apart, each is in bf16, in the low half of its expert's word."""
    words = topk_ids if isinstance(topk_ids, Tensor) else topk_ids[0]
    require(words.dtype == torch.int32, "it would read the choices of experts as int32")
    words = packed(words, "topk_ids", *shape)
    if isinstance(topk_ids, Tensor):
        return words >> 16, (words << 16).view(torch.float32)
    return words, packed(topk_ids[1], "the experts' shares", *shape).float()


def chosen_routes(
    logits: Tensor,
    bias: Tensor | None,
    method: int,
    top_k: int,
    groups: tuple[int, int],
    factor: float | None,
    normalises: bool,
) -> tuple[Tensor, Tensor]:
    """Returns each token's experts, and their shares, which the kernel keeps in bf16."""
    methods: type[enum.IntEnum] = seams.get("contracts_blackwell.routing_methods")
    name, logits = methods(method).name, logits.float()
    require(top_k <= logits.shape[1], f"it would choose {top_k} of {logits.shape[1]} experts")
    if name in ("DeepSeekV3", "MiniMax2"):
        scores = logits.sigmoid()
        biased = scores if bias is None else scores + packed(bias, "routing_bias", len(logits.T))
        if name == "DeepSeekV3" and groups[0] > 1:
            biased = _within_best_groups(biased, *groups)
        experts = _best(biased, top_k)
        shares = _normalised(scores.gather(1, experts)) * (1.0 if factor is None else factor)
        return experts, shares.bfloat16().float()
    require(name != "Llama4" or top_k == 1, "Llama 4's router chooses only one expert")
    experts = _best(logits, top_k)
    shares = logits.gather(1, experts)
    if name == "Default":
        shares = logits.softmax(1).gather(1, experts)
    elif name in ("Renormalize", "RenormalizeNaive"):
        shares = shares.softmax(1)
    elif name in ("Llama4", "Sigmoid", "TopKSigmoid", "SigmoidRenorm"):
        shares = shares.sigmoid()
        shares = _normalised(shares) if name == "SigmoidRenorm" and normalises else shares
    else:
        require(name == "TopK", f"its launcher refuses the routing method {name}")
    return experts, shares.bfloat16().float()


def _best(scores: Tensor, count: int) -> Tensor:
    """Of equal scores, the first wins."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


def _normalised(shares: Tensor) -> Tensor:
    return shares / (shares.sum(1, keepdim=True) + _LEAST_SUM)


def _within_best_groups(scores: Tensor, count: int, kept: int) -> Tensor:
    experts = scores.shape[1]
    require(
        experts % count == 0 and 0 < kept <= count,
        f"it cannot keep {kept} of {count} groups of {experts} experts",
    )
    groups = scores.unflatten(1, (count, -1))
    best = _best(groups.topk(2).values.sum(2), kept)
    is_kept = torch.zeros(groups.shape[:2], dtype=torch.bool, device="cpu").scatter_(1, best, True)
    return groups.masked_fill(~is_kept[..., None], -math.inf).flatten(1)
