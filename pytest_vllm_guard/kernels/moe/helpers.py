"""Substitutes for the helpers around Triton's experts, which the wheel has as machine code only."""

from __future__ import annotations

import torch
from torch.nn.functional import pad, silu

from pytest_vllm_guard.simulator.libraries.vllm_helpers import Substitutes
from pytest_vllm_guard.simulator.torch.shadows import shadow

_NO_EXPERT = -1


def _sort_into_blocks(
    topk_ids: torch.Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: torch.Tensor,
    experts_ids: torch.Tensor,
    num_tokens_post_pad: torch.Tensor,
    maybe_expert_map: torch.Tensor | None = None,
) -> None:
    """Lists each expert's choices in whole blocks. A number past the last choice is padding."""
    choices = shadow(topk_ids).flatten()
    if maybe_expert_map is not None:
        choices = shadow(maybe_expert_map)[choices]
    lists = [(choices == expert).nonzero()[:, 0] for expert in range(num_experts)]
    lists = [pad(each, (0, -len(each) % block_size), value=len(choices)) for each in lists]
    owners = [expert for expert, each in enumerate(lists) for _ in range(len(each) // block_size)]
    shadow(sorted_token_ids).fill_(len(choices))[: len(owners) * block_size] = torch.cat(lists)
    shadow(experts_ids).fill_(_NO_EXPERT)[: len(owners)] = torch.tensor(owners)
    shadow(num_tokens_post_pad).fill_(len(owners) * block_size)


def _activate(result: torch.Tensor, input: torch.Tensor) -> None:
    gate, value = shadow(input).float().chunk(2, -1)
    shadow(result).copy_(silu(gate) * value)


def _add_up(
    input: torch.Tensor,
    output: torch.Tensor,
    topk_ids: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
) -> None:
    """Given the choices, it leaves out padding and the experts of other ranks."""
    rows = shadow(input).float()
    if topk_ids is not None:
        choices = shadow(topk_ids)
        local = choices if expert_map is None else shadow(expert_map)[choices]
        rows = rows.masked_fill(((choices < 0) | (local < 0))[..., None], 0)
    shadow(output).copy_(rows.sum(1))


SUBSTITUTES: Substitutes = {
    "_moe_C::moe_align_block_size": _sort_into_blocks,
    "_C::silu_and_mul": _activate,
    "_moe_C::moe_sum": _add_up,
}
