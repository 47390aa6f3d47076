"""Alters normally distributed inputs so that softmax meets its hard cases."""

from __future__ import annotations

import itertools
from typing import Literal

import torch

from pytest_vllm_guard.datatypes.cases import AttentionCase

Side = Literal["query", "keys", "values"]

_HUGE_FACTOR = 16
# Even at head size 64, every query-key product is below -70,000, yet fp16 holds each factor.
_OPPOSED = 48
_DOMINANT_QUERY, _DOMINANT_KEY = 8, 24


def stress(case: AttentionCase, side: Side, drawn: torch.Tensor, start: int) -> torch.Tensor:
    """Changes `drawn` in place. It is [token, head, element], from the batch's token `start`."""
    if side == "values" or case.logits == "normal":
        return drawn
    if case.logits == "huge":
        return drawn.mul_(_HUGE_FACTOR)
    if case.logits == "very_negative":
        drawn.mul_(2).round_().div_(2)  # so that fp32 adds the small products to the large exactly
        drawn[..., : case.head_size // 2] = _OPPOSED if side == "query" else -_OPPOSED
    elif side == "query":
        drawn[..., 0] = _DOMINANT_QUERY
    else:
        drawn[..., 0] = 0
        for token in dominant_keys(case):
            if 0 <= token - start < len(drawn):
                drawn[token - start, :, 0] = _DOMINANT_KEY
    return drawn


def dominant_keys(case: AttentionCase) -> list[int]:
    """Picks the first key of a request's last page or, in every other request, the key before."""
    starts = itertools.accumulate(case.kv_lens, initial=0)
    return [
        start + max(0, (length - 1) // case.page_size * case.page_size - index % 2)
        for index, (start, length) in enumerate(zip(starts, case.kv_lens, strict=False))
        if length
    ]
