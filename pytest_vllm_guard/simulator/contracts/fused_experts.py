"""Does the work of FlashInfer's fused experts on Hopper, in the CuTe DSL and in CUTLASS."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.contracts.contract import (
    Contract,
    require,
    unless_it_would_be_built,
)
from pytest_vllm_guard.simulator.contracts.multiplying import (
    BLOCK,
    packed,
    product,
    rounded_by_group,
    rows_by_expert,
    scaled_by_block,
    unscaled,
)
from pytest_vllm_guard.simulator.torch.shadows import to_fp8, widened

_INTERLEAVED = 32
"""The CuTe DSL's first weight has this many rows of `up`, then as many of `gate`, and so on."""


def _up_and_gate(sums: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """The sums have `run` values of `up`, then as many of `gate`, and so on."""
    up, gate = sums.unflatten(1, (-1, 2, run)).unbind(2)
    return up.flatten(1), gate.flatten(1)


def _activated(
    sums: Tensor,
    kind: int,
    run: int,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float = math.inf,
) -> Tensor:
    kinds: type[enum.IntEnum] = seams.get("contracts_products.activations")
    if (name := kinds(kind).name) == "Relu2":
        return sums.relu().square()
    up, gate = _up_and_gate(sums, run)
    if name in ("Swiglu", "SwigluBias"):
        gate = gate.clamp(max=limit)
        return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)
    if name in ("Geglu", "GegluTanh"):
        return gelu(gate, approximate="none" if name == "Geglu" else "tanh") * up
    raise NotImplementedError(f"its activation is {name}")


def _combine(
    output: Tensor,
    rows: Tensor,
    choices: Tensor,
    shares: Tensor,
    held: range,
    expert_of: Callable[[int, Tensor], Tensor],
) -> None:
    """A choice of an expert that another rank holds, or of none, adds nothing."""
    tokens, top_k = len(rows), choices.shape[1]
    require(choices.dtype == torch.int32, "it would read the choices of experts as int32")
    require(shares.dtype == torch.float32, "it would read the experts' shares as fp32")
    choices = packed(choices, "token_selected_experts", tokens, top_k)
    shares = packed(shares, "token_final_scales", tokens * top_k, 1)
    total = widened(torch.zeros(output.shape))
    for expert, routes in rows_by_expert(choices - held.start, len(held)):
        results = expert_of(expert, rows[routes // top_k]).to(output.dtype)
        total.index_add_(0, routes // top_k, widened(results) * shares[routes])
    output.copy_(total)


def _in_cute_dsl(
    result: Tensor,
    x: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    w1_weight: Tensor,
    w2_weight: Tensor,
    num_experts: int,
    top_k: int,
    num_local_experts: int | None,
    local_expert_offset: int,
    activation_type: int,
    swiglu_alpha: float,
    swiglu_beta: float,
    swiglu_limit: float,
    situ_beta: float | None,
    situ_linear_beta: float | None,
) -> None:
    count, given = num_local_experts or num_experts, min(len(w1_weight), len(w2_weight))
    require(count <= given, f"it would read the weights of {count} experts, and has {given}")
    choices = packed(token_selected_experts, "token_selected_experts", len(x), top_k)
    first, second = unscaled(w1_weight), unscaled(w2_weight)

    def expert_of(expert: int, rows: Tensor) -> Tensor:
        sums = product(rows, first[expert])
        if situ_beta is None:
            constants = (swiglu_alpha, swiglu_beta, swiglu_limit)
            hidden = _activated(sums, activation_type, _INTERLEAVED, *constants)
        else:
            hidden = _situ(sums, situ_beta, situ_linear_beta)
        return product(hidden.to(x.dtype), second[expert])

    held = range(local_expert_offset, local_expert_offset + count)
    _combine(result, x, choices, token_final_scales, held, expert_of)


def _situ(sums: Tensor, gate_bound: float, up_bound: float | None) -> Tensor:
    up, gate = _up_and_gate(sums, _INTERLEAVED)
    up = up if up_bound is None else up_bound * (up / up_bound).tanh()
    return gate_bound * (gate / gate_bound).tanh() * gate.sigmoid() * up


def _in_cutlass(
    result: Tensor | Sequence[Tensor],
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    quant_scales: Sequence[Tensor] | None,
    swiglu_alpha: Tensor | None,
    swiglu_beta: Tensor | None,
    swiglu_limit: Tensor | None,
    ep_rank: int,
    use_deepseek_fp8_block_scale: bool,
    activation_type: int,
) -> None:
    output = result if isinstance(result, Tensor) else result[0]
    count, _, width = fc2_expert_weights.shape
    weights = (fc1_expert_weights, fc2_expert_weights)
    for each in (input, *weights):
        require(each.is_contiguous(), "its launcher refuses a tensor that is not contiguous")
    scales = quant_scales or ()
    if use_deepseek_fp8_block_scale:
        linear = _by_block(weights, scales)
    elif input.dtype == fc1_expert_weights.dtype == torch.float8_e4m3fn:
        linear = _by_tensor(weights, scales)
    elif input.dtype == fc1_expert_weights.dtype and input.is_floating_point() and not scales:
        linear = _unquantised(weights)
    else:
        raise NotImplementedError(f"its weights are of {fc1_expert_weights.dtype}")
    given = {"alpha": swiglu_alpha, "beta": swiglu_beta, "limit": swiglu_limit}
    constants = {
        name: packed(values, f"swiglu_{name}", count).tolist()
        for name, values in given.items()
        if values is not None
    }

    def expert_of(expert: int, rows: Tensor) -> Tensor:
        sums = widened(linear(0, expert, rows).to(output.dtype))
        own = {name: values[expert] for name, values in constants.items()}
        return linear(1, expert, _activated(sums, activation_type, width, **own).to(output.dtype))

    held = range(ep_rank * count, (ep_rank + 1) * count)
    _combine(output, input.float(), token_selected_experts, token_final_scales, held, expert_of)


_Linear = Callable[[int, int, Tensor], Tensor]
"""It takes the number of the weight (0 or 1), the expert, and the rows."""


def _unquantised(weights: Sequence[Tensor]) -> _Linear:
    both = [unscaled(each) for each in weights]
    return lambda which, expert, rows: product(rows, both[which][expert])


def _by_block(weights: Sequence[Tensor], scales: Sequence[Tensor]) -> _Linear:
    both = []
    for weight, given in zip(weights, scales, strict=True):
        blocks = (-(-size // BLOCK) for size in weight.shape[1:])
        given = packed(given, "quant_scales", len(weight), *blocks)
        both.append(scaled_by_block(weight, given, BLOCK))
    return lambda which, expert, rows: product(rounded_by_group(rows), both[which][expert])


def _by_tensor(weights: Sequence[Tensor], scales: Sequence[Tensor]) -> _Linear:
    """The scales undo the first product's quantisation, make the second's, and undo that."""
    plain, count = _unquantised(weights), len(weights[0])
    undoing = [packed(each, "quant_scales", count) for each in (scales[0], scales[2])]
    making = scales[1].expand(count)

    def linear(which: int, expert: int, rows: Tensor) -> Tensor:
        rows = to_fp8(rows.float() * making[expert]) if which else rows
        return plain(which, expert, rows) * undoing[which][expert]

    return linear


_TUNING = ("use_fused_finalize", "enable_pdl")


def _allocating(name: str, hidden: str, output: str) -> Callable[..., Any]:
    def allocate(**given: Any) -> Any:
        if (result := given.get(output)) is not None:
            return result
        return torch.empty_like(given[hidden], dtype=given.get("output_dtype"))

    return unless_it_would_be_built(name, allocate)


CONTRACTS = [
    Contract(
        "flashinfer::cute_dsl_fused_moe_bf16",
        "MoE",
        "contracts_products.cute_experts",
        _in_cute_dsl,
        "tests/kernels/moe/test_flashinfer_cutedsl_sm90_moe.py::test_flashinfer_cutedsl_sm90_moe"
        " k=512",
        tuning=(*_TUNING, "moe_output", "intermediate_buffer", "tactic"),
        launcher=_allocating("cute_dsl_fused_moe_bf16", "x", "moe_output"),
    ),
    Contract(
        "flashinfer::cutlass_fused_moe",
        "MoE",
        "contracts_products.cutlass_experts",
        _in_cutlass,
        "tests/kernels/moe/test_flashinfer.py::test_flashinfer_cutlass_moe_fp8_no_graph"
        " m=10 n=128 k=256 e=4",
        # The weights' own shapes say which part of the model this rank has.
        tuning=(
            *(*_TUNING, "output", "output_dtype", "tp_size", "tp_rank", "ep_size"),
            *("tune_max_num_tokens", "profile_ids", "workspace_buffer"),
        ),
        launcher=_allocating("cutlass_fused_moe", "input", "output"),
    ),
]
