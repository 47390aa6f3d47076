"""Does the work of trtllm-gen's experts, whose weights and scales are stored shuffled."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import gelu

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.contracts import microscaling, trtllm_routing
from pytest_vllm_guard.simulator.contracts.contract import (
    Contract,
    require,
    unless_it_would_be_built,
)
from pytest_vllm_guard.simulator.contracts.microscaling import MX_GROUP, NV_GROUP
from pytest_vllm_guard.simulator.contracts.multiplying import (
    BLOCK,
    decoded_once,
    packed,
    product,
    rounded_by_group,
    rows_by_expert,
    scaled_by_group,
    spread,
)
from pytest_vllm_guard.simulator.contracts.packed_weights import in_order
from pytest_vllm_guard.simulator.torch.shadows import to_fp8

_Form = Literal["bf16", "fp8", "blocks", "mx", "nv"]
_MAJOR_K, _BLOCK_MAJOR_K = 0, 2
_MXFP8 = 2
_ROUNDED: dict[_Form, Callable[[Tensor], Tensor]] = {
    "bf16": Tensor.bfloat16,
    "fp8": to_fp8,
    "blocks": rounded_by_group,
    "mx": lambda rows: microscaling.scaled(*microscaling.to_mxfp8(rows)),
    "nv": microscaling.rounded_to_nvfp4,
}
"""The second product's input has the form of the first one's."""


def _unshuffled(stored: Tensor, run: int) -> Tensor:
    """Of each run of rows, a thread stores every eighth as neighbours."""
    return in_order(stored.mT, run // 8, 8, order=(1, 0)).mT


@decoded_once
def _weights(
    stored: Tensor, scales: Tensor | None, form: _Form, is_shuffled: bool, layout: int
) -> Tensor:
    """Returns [experts, outputs, inputs]."""
    require(stored.is_contiguous(), "its launcher refuses weights that are not contiguous")
    require(
        stored.dim() == {_MAJOR_K: 3, _BLOCK_MAJOR_K: 4}.get(layout),
        f"weights with {stored.dim()} dimensions do not have the layout {int(layout)}",
    )
    values = microscaling.from_fp4(stored) if stored.dtype == torch.uint8 else stored.float()
    if layout == _BLOCK_MAJOR_K:
        values = values.transpose(1, 2).flatten(2)
    count, height, width = values.shape
    if scales is not None and form != "blocks":  # these scales were shuffled with their rows
        columns = width // (NV_GROUP if form == "nv" else MX_GROUP)
        values = microscaling.scaled(
            values, microscaling.untiled(scales, "its weights' scales", count, height, columns)
        )
    if is_shuffled:
        values = _unshuffled(values, 16 if form == "blocks" else 32)
    if scales is not None and form == "blocks":
        require(scales.dtype == torch.float32, "it would read its weights' scales as fp32")
        blocks = packed(scales, "its weights' scales", count, height // BLOCK, width // BLOCK)
        values = values * spread(blocks, values.shape, BLOCK, BLOCK)
    return values.contiguous()


def _inputs(
    states: Tensor, scales: Tensor | None, quantisation: int | None
) -> tuple[Tensor, _Form]:
    states = packed(states, "hidden_states", *states.shape)
    if states.dtype == torch.bfloat16:
        return states, "bf16"
    if scales is None:
        require(states.dtype == torch.float8_e4m3fn, f"it takes no input of {states.dtype}")
        return states.float(), "fp8"
    tokens, width = states.shape
    if quantisation not in (None, _MXFP8):
        require(scales.dtype == torch.float32, "it would read its input's scales as fp32")
        by_token = packed(scales, "hidden_states_scale", width // BLOCK, tokens).T
        return scaled_by_group(states, by_token), "blocks"
    is_fp4 = states.dtype == torch.uint8
    values = microscaling.from_fp4(states) if is_fp4 else states
    columns = values.shape[1] // (NV_GROUP if is_fp4 else MX_GROUP)
    scales = packed(scales.view(torch.uint8), "hidden_states_scale", tokens, columns)
    return microscaling.scaled(values, scales), "nv" if is_fp4 else "mx"


def _activated(
    sums: Tensor,
    kind: str,
    are_paired: bool,
    alpha: float = 1.0,
    beta: float = 0.0,
    limit: float = math.inf,
    gate_scale: float = 1.0,
) -> Tensor:
    """`up` comes before `gate`. The limit and `beta` apply to sums that are not yet scaled."""
    if kind == "Relu2":
        return (sums * gate_scale).relu().square()
    up, gate = (sums[:, ::2], sums[:, 1::2]) if are_paired else sums.chunk(2, 1)
    up, gate = up.clamp(-limit, limit) + beta, gate.clamp(max=limit) * gate_scale
    if kind == "Swiglu":
        return up * gate * (alpha * gate).sigmoid()
    if kind == "Geglu":
        return up * gelu(gate)
    raise NotImplementedError(f"its activation is {kind}")


def _of_each_expert(count: int, **given: Tensor | None) -> list[dict[str, float]]:
    lists = {}
    for name, values in given.items():
        if values is not None:
            require(values.dtype == torch.float32, f"it would read each {name} as fp32")
            lists[name] = packed(values, f"the experts' {name}", count).tolist()
    return [{name: each[expert] for name, each in lists.items()} for expert in range(count)]


def _biases(bias: Tensor | None, weights: Tensor) -> Tensor:
    if bias is None:
        return weights.new_zeros(weights.shape[:2])
    require(bias.dtype == torch.float32, "it would read a bias as fp32")
    return _unshuffled(packed(bias, "a bias", *weights.shape[:2], 1), 32)[..., 0]


def _experts(
    results: Tensor | Sequence[Tensor],
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    gemm2_weights: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int,
    routing_logits: Tensor | None = None,
    routing_bias: Tensor | None = None,
    topk_ids: Tensor | Sequence[Tensor] | None = None,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    use_routing_scales_on_input: bool = False,
    hidden_states_scale: Tensor | None = None,
    gemm1_weights_scale: Tensor | None = None,
    gemm2_weights_scale: Tensor | None = None,
    gemm1_bias: Tensor | None = None,
    gemm2_bias: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output1_scale_scalar: Tensor | None = None,
    output1_scale_gate_scalar: Tensor | None = None,
    output2_scale_scalar: Tensor | None = None,
    output1_scales_scalar: Tensor | None = None,
    output1_scales_gate_scalar: Tensor | None = None,
    output2_scales_scalar: Tensor | None = None,
    use_shuffled_weight: bool = True,
    weight_layout: int = _MAJOR_K,
    fp8_quantization_type: int | None = None,
    activation_type: int | None = None,
    do_finalize: bool = True,
) -> None:
    """FlashInfer has one function for each form and way of routing. Each has some of these."""
    rows, form = _inputs(hidden_states, hidden_states_scale, fp8_quantization_type)
    layout = (form, use_shuffled_weight, weight_layout)
    first = _weights(gemm1_weights, gemm1_weights_scale, *layout)
    second = _weights(gemm2_weights, gemm2_weights_scale, *layout)
    require(
        local_num_experts <= len(first) and local_expert_offset + local_num_experts <= num_experts,
        f"it would use {local_num_experts} experts from number {local_expert_offset} on, "
        f"and has {len(first)} of {num_experts}",
    )
    require(
        (first.shape[2], second.shape[2]) == (rows.shape[1], intermediate_size),
        f"its weights do not take rows of {rows.shape[1]} and {intermediate_size}",
    )
    if topk_ids is None:
        assert routing_logits is not None
        logits = packed(routing_logits, "routing_logits", len(rows), num_experts)
        groups = (n_group or 0, topk_group or 0)
        how = (routing_method_type, top_k, groups, routed_scaling_factor, norm_topk_prob)
        experts, shares = trtllm_routing.chosen_routes(logits, routing_bias, *how)
    else:
        experts, shares = trtllm_routing.given_routes(topk_ids, len(rows), top_k)
    if routing_replay_out is not None:
        packed(routing_replay_out, "routing_replay_out", *experts.shape).copy_(experts)
    if output1_scales_scalar is not None:
        output1_scale_scalar, output2_scale_scalar = output1_scales_scalar, output2_scales_scalar
        output1_scale_gate_scalar = output1_scales_gate_scalar
    constants = _of_each_expert(
        local_num_experts,
        alpha=gemm1_alpha,
        beta=gemm1_beta,
        limit=gemm1_clamp_limit,
        gate_scale=output1_scale_gate_scalar,
    )
    scales = _of_each_expert(local_num_experts, up=output1_scale_scalar, down=output2_scale_scalar)
    kinds: type[enum.IntEnum] = seams.get("contracts_products.activations")
    kind = "Swiglu" if activation_type is None else kinds(activation_type).name
    biases = _biases(gemm1_bias, first), _biases(gemm2_bias, second)
    by_route = rows.new_zeros(experts.numel(), second.shape[1], dtype=torch.bfloat16)
    places = torch.full((experts.numel(),), -1, device="cpu")
    for expert, routes in rows_by_expert(experts - local_expert_offset, local_num_experts):
        sums = product(rows[routes // top_k], first[expert]) + biases[0][expert]
        if use_routing_scales_on_input:
            sums *= shares.flatten()[routes, None]
        hidden = _activated(sums, kind, form != "blocks", **constants[expert])
        hidden = _ROUNDED[form](hidden.float() * scales[expert].get("up", 1.0))
        sums = product(hidden, second[expert]) + biases[1][expert]
        by_route[routes] = (sums * scales[expert].get("down", 1.0)).bfloat16()
        places[routes] = len(places) - 1 - routes
    if not do_finalize:  # any order of the rows will do, but that of the routes would hide faults
        for result, values in zip(results, (by_route.flip(0), shares, places), strict=True):
            result.copy_(values.view(result.shape))
        return
    output = results if isinstance(results, Tensor) else results[0]
    shares = shares.masked_fill(places.view_as(shares) < 0, 0)
    shares = torch.ones_like(shares) if use_routing_scales_on_input else shares
    total = by_route.new_zeros(len(rows), by_route.shape[1], dtype=torch.float32)
    for choice in range(top_k):  # the kernel rounds once for each, in this order
        total = (total + by_route[choice::top_k].double() * shares[:, choice, None]).float()
    packed(output, "output", *output.shape).copy_(total[:, : output.shape[1]])


def _contract(seam: str, *proofs: str) -> Contract:
    name = seam.partition(".")[2]
    function = f"trtllm_{name}_moe"

    def allocate(hidden_states: Tensor, top_k: int, **given: Any) -> Tensor | list[Tensor]:
        tokens, width = hidden_states.shape
        width *= 2 if hidden_states.dtype == torch.uint8 else 1
        empty = hidden_states.new_empty
        if not given.get("do_finalize", True):
            shares = empty(tokens, top_k, dtype=torch.bfloat16)
            if isinstance(routes := given.get("topk_ids"), tuple):
                shares = routes[1]
            rows = empty(tokens * top_k, width, dtype=torch.bfloat16)
            return [rows, shares, empty(tokens * top_k, dtype=torch.int32)]
        if (output := given.get("output")) is None:
            output = empty(tokens, width, dtype=torch.bfloat16)
        return [output] if name.startswith("fp4") else output

    def launcher(real: Callable[[], Any], /, **given: Any) -> Any:
        """Only the C++ launcher allocates the rows that are left to be summed."""
        if given.get("do_finalize", True):
            return unless_it_would_be_built(function, allocate)(real, **given)
        return allocate(**given)

    return Contract(
        f"flashinfer::{function}",
        "MoE",
        seam,
        _experts,
        "; ".join(f"{each} gpu=b200" for each in proofs),
        tuning=(
            *("output", "enable_pdl", "tune_max_num_tokens", "workspace_buffer"),
            "hidden_states_scale_layout",
        ),
        launcher=launcher,
    )


_VLLMS = "tests/kernels/moe/test"
_SMALL = "num_experts=32 intermediate_size=256 hidden_size=512"
_FLASHINFERS = "flashinfer:tests/moe/test_trtllm_gen_fused_moe.py"
CONTRACTS = (
    _contract(
        "contracts_blackwell.bf16",
        f"{_VLLMS}_routed_experts_capture_monolithic.py"
        "::test_routing_replay_reports_the_routed_experts kernel=bf16 simulated=False",
        f"{_FLASHINFERS}::test_bf16_moe_swiglu_oa_activation_params",
    ),
    _contract(
        "contracts_blackwell.bf16_routed",
        f"{_VLLMS}_trtllm_bf16_moe.py::test_trtllm_bf16_moe_modular_no_graph m=64 n=128 k=256 e=16",
    ),
    _contract(
        "contracts_blackwell.fp8_per_tensor_scale",
        f"{_VLLMS}_flashinfer.py::test_flashinfer_per_tensor_moe_fp8_no_graph m=10 n=128 k=256",
    ),
    _contract(
        "contracts_blackwell.fp8_block_scale",
        f"{_VLLMS}_ocp_mx_moe.py::test_trtllm_gen_mxfp8_block_scale_moe {_SMALL}",
        f"{_VLLMS}_flashinfer.py::test_trtllm_mxfp8_minimax2_routing_applies_routed_scale",
        f"{_FLASHINFERS}::test_dsfp8_block_scale_moe_swiglu_oa_activation_params",
    ),
    _contract(
        "contracts_blackwell.fp8_block_scale_routed",
        f"{_VLLMS}_flashinfer.py::test_trtllm_fp8_block_moe_deferred_finalize m=16",
    ),
    _contract(
        "contracts_blackwell.fp4_block_scale",
        f"{_VLLMS}_ocp_mx_moe.py::test_trtllm_gen_mxfp4_fused_moe {_SMALL}",
    ),
    _contract(
        "contracts_blackwell.fp4_block_scale_routed",
        f"{_VLLMS}_trtllm_nvfp4_moe.py::test_trtllm_fp4_moe_no_graph m=64 n=256 k=512 e=16"
        " per_token_activation=False activation=MoEActivation.SILU",
    ),
)
