"""Computes latent attention in plain fp32 torch, and compares a kernel's output with it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.kernels.attention.reference import compare_rows, samples
from pytest_vllm_guard.kernels.mla import LATENT_SIZE, ROPE_SIZE

Mistake = Callable[[int, torch.Tensor], torch.Tensor]
"""It changes the logits of a request, so that a clue can be tried."""


class Projections(NamedTuple):
    """Each turns a latent vector into the heads' own, and is [head, element, latent element]."""

    keys: torch.Tensor
    values: torch.Tensor


def attend(
    query: torch.Tensor,
    positions: torch.Tensor,
    cached: torch.Tensor,
    scale: float,
    projections: Projections | None,
    distort: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor:
    """With no projections, the query and the output are in the latent space."""
    query, cached = query.float(), cached.float()
    if projections:
        own, rotary = query.tensor_split([-ROPE_SIZE], -1)
        query = torch.cat([torch.einsum("the,hel->thl", own, projections.keys.float()), rotary], -1)
    hidden = positions[:, None] < torch.arange(len(cached), device=cached.device)
    logits = (query @ cached.T * scale).masked_fill_(hidden[:, None], -torch.inf)
    mixed = (distort(logits) if distort else logits).softmax(-1) @ cached[:, :LATENT_SIZE]
    return torch.einsum("thl,hel->the", mixed, projections.values.float()) if projections else mixed


def compare(
    paging: AttentionCase,
    query: torch.Tensor,
    cached: torch.Tensor,
    output: torch.Tensor,
    scale: float,
    allowed: float,
    projections: Projections | None = None,
    mistake: Mistake | None = None,
) -> float:
    """Returns the largest error as a share of the allowed one."""
    worst = 0.0
    for index, rows, tokens, positions, own in samples(paging, output):
        distort = functools.partial(mistake, index) if mistake else None
        expected = attend(query[tokens], positions, cached[own], scale, projections, distort)
        worst = max(worst, compare_rows(index, rows, output[tokens], expected, allowed))
    return worst
