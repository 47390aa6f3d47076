"""Computes attention in plain fp32 torch, and compares a kernel's output with it."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch

from pytest_vllm_guard.datatypes.cases import AttentionCase, sink_logits
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.kernels.comparison import RELATIVE, largest_share, row_errors

_ALL_ROWS_UP_TO = 256
_SAMPLED_ROWS = 32
_TILE_EDGES = (16, 64, 128, 192)
# A logit's fp32 error grows with its size, and becomes the relative error of its weight.
_LOGIT_ERROR = 4 * torch.finfo(torch.float32).eps


def rows_to_check(queries: int) -> list[int]:
    """Picks all rows of a short request, or a long one's ends, tile edges and a fixed sample."""
    if queries <= _ALL_ROWS_UP_TO:
        return list(range(queries))
    edges = {row for edge in _TILE_EDGES for row in (edge - 1, edge)}
    last_tiles = {(queries - 1) // edge * edge for edge in _TILE_EDGES}
    sample = random.Random(queries).sample(range(queries), _SAMPLED_ROWS)
    return sorted({0, queries - 1, *edges, *last_tiles, *sample})


class Sample(NamedTuple):
    """Holds the queries to check of one request."""

    request: int
    rows: torch.Tensor
    tokens: torch.Tensor
    """These are the same rows, counted from the start of the batch."""
    positions: torch.Tensor
    keys: slice


def samples(case: AttentionCase, output: torch.Tensor) -> Iterator[Sample]:
    """Fails unless all of a request's output is finite. Nobody reads that of padding."""
    torch.set_float32_matmul_precision("highest")
    token = key = 0
    for index, (queries, keys) in enumerate(zip(case.query_lens, case.kv_lens, strict=True)):
        if queries and keys:
            if not output[token : token + queries].isfinite().all():
                message = f"request {index} has values that are not finite"
                raise CheckFailed("output", message, "not_finite")
            rows = torch.tensor(rows_to_check(queries), device=output.device)
            yield Sample(index, rows, token + rows, rows + keys - queries, slice(key, key + keys))
        token, key = token + queries, key + keys


def attend(
    case: AttentionCase,
    query: torch.Tensor,
    positions: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output and log-sum-exp of the queries at `positions` of one request.

    Tensors are [token, head, element]. A row that sees no key has zeros, and minus infinity.
    """
    distance = positions[:, None] - torch.arange(len(keys), device=keys.device)
    hidden = distance < 0
    if case.window is not None:
        hidden |= distance > case.window
    outputs, sums = [], []
    for head, group in enumerate(query.float().chunk(case.kv_heads, dim=1)):
        logits = (group.contiguous() @ keys[:, head].float().T).mul_(case.head_size**-0.5)
        if case.soft_cap is not None:
            logits = case.soft_cap * torch.tanh(logits / case.soft_cap)
        weights = logits.masked_fill_(hidden[:, None], -torch.inf).softmax(-1)
        sums.append(logits.amax(-1) - weights.amax(-1).log())  # this saves a second exponential
        outputs.append(weights @ values[:, head].float())
    sees_none = hidden.all(-1)[:, None]
    output = torch.cat(outputs, dim=1).masked_fill_(sees_none[..., None], 0)
    log_sums = torch.cat(sums, dim=1).masked_fill_(sees_none, -torch.inf)
    if case.sinks:
        sinks = log_sums.new_tensor(sink_logits(case.query_heads))
        output *= (log_sums - sinks).sigmoid()[..., None]
    return output, log_sums


def compare(
    case: AttentionCase,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    output: torch.Tensor,
    allowed: float,
    log2_sums: torch.Tensor | None = None,
) -> float:
    """Returns the largest error as a share of the allowed one."""
    if output.shape != query.shape:
        raise CheckFailed(
            "output", f"its shape is {tuple(output.shape)}, not {tuple(query.shape)}", "shape"
        )
    sums = None if log2_sums is None else log2_sums * math.log(2)
    worst = 0.0
    for index, rows, tokens, positions, own in samples(case, output):
        # As bytes, because torch cannot index every fp8 type.
        chosen = query.view(torch.uint8)[tokens].view(query.dtype)
        expected, expected_sums = attend(case, chosen, positions, keys[own], values[own])
        is_masked = expected_sums.isinf()
        limits = allowed + _LOGIT_ERROR * expected_sums.abs().masked_fill(is_masked, 0)
        worst = max(worst, compare_rows(index, rows, output[tokens], expected, limits))
        if sums is not None:  # a logarithm, so its absolute error is a relative one
            got = sums[tokens]
            errors = (got - expected_sums).abs().masked_fill(got == expected_sums, 0)
            name_place = functools.partial(_name_place, index, rows)
            worst = max(worst, largest_share("log-sum-exp", errors, limits, name_place, ""))
    return worst


def compare_rows(
    request: int,
    rows: torch.Tensor,
    got: torch.Tensor,
    expected: torch.Tensor,
    limits: torch.Tensor | float,
) -> float:
    unit, code = RELATIVE, "off"
    if not got.float().any():
        unit, code = f"{unit} (the request's output is all zeros)", "zeros"
    name_place = functools.partial(_name_place, request, rows)
    return largest_share("output", row_errors(got, expected), limits, name_place, unit, code)


def _name_place(request: int, rows: torch.Tensor, row: int, head: int) -> str:
    return f"request {request}, query {int(rows[row])}, head {head}"
