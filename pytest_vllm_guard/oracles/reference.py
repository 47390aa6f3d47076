"""Attention in plain fp32 torch, and the comparison of a kernel's output with it."""

from __future__ import annotations

import random

import torch

from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import CheckFailed

_ALL_ROWS_UP_TO = 256
_SAMPLED_ROWS = 32
_TILE_EDGES = (16, 64, 128, 192)


def tolerance(output_dtype: torch.dtype, multiplies_in_fp8: bool) -> float:
    """The error allowed, as a share of the largest element in the same row of the reference.

    A kernel rounds three times: the weights, each chunk's result, and the output. In fp8 the
    weights' rounding swamps the rest.
    """
    if multiplies_in_fp8:
        return float(torch.finfo(torch.float8_e4m3fn).eps)
    return 3 * float(torch.finfo(output_dtype).eps)


def rows_to_check(queries: int) -> list[int]:
    """Every row of a short request; of a long one its ends, tile edges and a fixed sample."""
    if queries <= _ALL_ROWS_UP_TO:
        return list(range(queries))
    edges = {row for edge in _TILE_EDGES for row in (edge - 1, edge)}
    last_tiles = {(queries - 1) // edge * edge for edge in _TILE_EDGES}
    sample = random.Random(queries).sample(range(queries), _SAMPLED_ROWS)
    return sorted({0, queries - 1, *edges, *last_tiles, *sample})


def attend(
    case: AttentionCase,
    query: torch.Tensor,
    positions: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
) -> torch.Tensor:
    """Queries at `positions` of one request. All tensors are [token, head, element]."""
    distance = positions[:, None] - torch.arange(len(keys), device=keys.device)
    hidden = distance < 0
    if case.window is not None:
        hidden |= distance > case.window
    outputs = []
    for head, group in enumerate(query.float().chunk(case.kv_heads, dim=1)):
        logits = group @ keys[:, head].float().T * case.head_size**-0.5
        if case.soft_cap is not None:
            logits = case.soft_cap * torch.tanh(logits / case.soft_cap)
        weights = logits.masked_fill_(hidden[:, None], -torch.inf).softmax(-1)
        outputs.append(weights @ values[:, head].float())
    return torch.cat(outputs, dim=1)


def compare(
    case: AttentionCase,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    output: torch.Tensor,
    allowed: float,
) -> float:
    """Returns the largest error as a share of the allowed one."""
    if output.shape != query.shape:
        raise CheckFailed("output", f"its shape is {tuple(output.shape)}, not {tuple(query.shape)}")
    torch.set_float32_matmul_precision("highest")
    requests = zip(
        query.split(case.query_lens),
        keys.split(case.kv_lens),
        values.split(case.kv_lens),
        output.split(case.query_lens),
        strict=True,
    )
    worst = 0.0
    for index, (own_query, own_keys, own_values, own_output) in enumerate(requests):
        if not len(own_query) or not len(own_keys):  # padding, whose output nobody reads
            continue
        if not own_output.isfinite().all():
            raise CheckFailed("output", f"request {index} has values that are not finite")
        rows = torch.tensor(rows_to_check(len(own_query)), device=query.device)
        positions = rows + len(own_keys) - len(own_query)
        # As bytes, because torch cannot index every fp8 type.
        chosen = own_query.view(torch.uint8)[rows].view(query.dtype)
        expected = attend(case, chosen, positions, own_keys, own_values)
        errors = (own_output[rows].float() - expected).abs().amax(-1) / expected.abs().amax(-1)
        error = float(errors.max())
        if not error <= allowed:
            row, head = divmod(int(errors.argmax()), case.query_heads)
            raise CheckFailed(
                "output",
                f"request {index}, query {int(rows[row])}, head {head} is off by {error:.4f} "
                f"of the row's largest value; {allowed:.4f} is allowed",
            )
        worst = max(worst, error)
    return worst / allowed
