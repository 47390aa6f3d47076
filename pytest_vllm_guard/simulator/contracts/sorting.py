"""Has the contracts of vLLM's sort of routes by expert, which uses CUB's machine code."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import Contract, require

_SCRATCH = (
    *("sort_workspace", "permuted_experts_id", "sorted_row_idx", "topk_ids_for_sort"),
    *("sorted_experts", "sorted_rows"),
)


def _sort(
    _: None,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    expert_map: Tensor | None,
    n_expert: int,
    expert_first_token_offset: Tensor,
    scatter_idx: Tensor,
) -> Tensor:
    """Returns the routes in their new order. Those of no expert, or another rank's, come last."""
    experts = topk_ids.flatten().long()
    is_valid = (experts >= 0) & (experts < n_expert)
    if expert_map is not None:
        own = expert_map[experts.where(is_valid, 0)]
        experts = own.where(own != -1, experts + n_expert)
    ordered, order = experts.where(is_valid, n_expert).sort(stable=True)
    numbers = torch.arange(len(expert_first_token_offset), device="cpu")
    expert_first_token_offset.copy_(torch.searchsorted(ordered.long(), numbers))
    routes = token_expert_indices.flatten()[order].long()
    require(((routes >= 0) & (routes < len(routes))).all(), "a route's number is out of range")
    scatter_idx.view(-1)[routes] = torch.arange(len(routes), dtype=torch.int32, device="cpu")
    return routes


def _permute(
    _: None,
    input: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    expert_map: Tensor | None,
    n_expert: int,
    topk: int,
    permuted_input: Tensor,
    expert_first_token_offset: Tensor,
    inv_permuted_idx: Tensor,
    permuted_idx: Tensor,
) -> None:
    tables = (expert_first_token_offset, inv_permuted_idx)
    routes = _sort(None, topk_ids, token_expert_indices, expert_map, n_expert, *tables)
    routes = routes if expert_map is None else routes[: int(expert_first_token_offset[-1])]
    held = min(len(permuted_input), len(permuted_idx))
    require(len(routes) <= held, f"it would write {len(routes)} rows of {held}")
    permuted_idx[: len(routes)] = routes
    permuted_input.view(torch.uint8)[: len(routes)] = input.view(torch.uint8)[routes // topk]


CONTRACTS = tuple(
    Contract(
        f"vLLM's {name}",
        "MoE",
        "contracts_sparse.sorts",
        work,
        "",
        operation=f"_moe_C::{name}",
        tuning=("n_local_expert", *_SCRATCH),
    )
    for name, work in (
        ("moe_permute", _permute),
        ("moe_permute_with_scratch", _permute),
        ("moe_prepare_scatter", _sort),
    )
)
