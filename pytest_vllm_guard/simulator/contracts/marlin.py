"""Does the work of Marlin and of its experts, whose blocks wait for one another on a GPU.

The kernels that repack its weights are executed, so this reads the real layout.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.contracts.multiplying import (
    decoded_once,
    packed,
    product,
    sorted_routes,
)
from pytest_vllm_guard.simulator.contracts.packed_weights import (
    Code,
    channel_scales_in_order,
    group_scales_in_order,
    in_order,
    unpacked,
)

_TILE = 16
_EXPONENT_BITS = {torch.float16: 5, torch.bfloat16: 8}


def _codes(words: Tensor, bits: int) -> Tensor:
    """A word has its even places in its lower half, and its odd ones in its upper half."""
    return in_order(unpacked(words, bits), 2, 16 // bits, order=(1, 0))


def _untiled(codes: Tensor) -> Tensor:
    """A tile has 16 inputs of 64 outputs, in the order in which a warp's threads hold them."""
    experts, tiles, width = codes.shape
    # The digits are the thread's output and pair of inputs, the warp, and the thread's 8 values.
    digits = codes.view(experts, tiles, -1, 8, 4, 4, 2, 2, 2)
    return digits.permute(0, 2, 5, 6, 3, 1, 7, 4, 8).reshape(experts, width // _TILE, -1)


def _scales(stored: Tensor, is_grouped: bool) -> Tensor:
    if stored.itemsize == 1:
        data = in_order(stored.view(torch.uint8), 2, 2, order=(1, 0))
        if stored.dtype == torch.float8_e4m3fn:  # NVFP4's are the bits of a half after its sign
            stored = (data.short() << 7).view(torch.float16)
        else:
            stored = data.view(stored.dtype)
    return (group_scales_in_order if is_grouped else channel_scales_in_order)(stored.double())


@decoded_once
def _weights(
    words: Tensor,
    code: Code,
    dtype: torch.dtype,
    scales: Tensor,
    global_scale: Tensor | None,
    zeros: Tensor | None,
    groups_of_inputs: Tensor | None,
) -> Tensor:
    """Each argument has a first dimension for the experts. So has the result."""
    values = code.values_of(_untiled(_codes(words, code.bits)))
    (experts, _, inputs), groups = values.shape, scales.shape[1]
    if groups_of_inputs is None:
        groups_of_inputs = (torch.arange(inputs) // (inputs // groups)).expand(experts, -1)
    require(
        ((groups_of_inputs >= 0) & (groups_of_inputs < groups)).all(),
        f"it would read the scales of a group that is not among its {groups}",
    )
    places = groups_of_inputs.long()[:, None].expand_as(values)
    if zeros is not None:
        points = zeros if zeros.is_floating_point() else _codes(zeros, code.bits)
        values -= group_scales_in_order(points).mT.gather(2, places)
    factors = _scales(scales, groups > 1)
    if global_scale is not None:
        factors *= packed(global_scale, "global_scale", experts, 1, 1)
    if code.exponent and (scales.itemsize > 1 or global_scale is not None):
        # It moves a float's bits and leaves its bias, which the caller has put into a scale.
        factors *= 2.0 ** (2 ** (code.exponent - 1) - 2 ** (_EXPONENT_BITS[dtype] - 1))
    weights = values * factors.float().mT.gather(2, places)
    # A global scale, and those of channels, are applied to the sums.
    return weights.to(dtype).float() if groups > 1 and global_scale is None else weights


def _given(tensor: Tensor | None, *leading: int) -> Tensor | None:
    """vLLM passes an empty tensor for none."""
    return tensor.view((*leading, *tensor.shape)) if tensor is not None and tensor.numel() else None


def _require_open(locks: Tensor) -> None:
    require(not locks.any(), "its blocks would wait for ever, as its locks are not all zero")


def _dense(
    result: Tensor,
    a: Tensor,
    b_q_weight: Tensor,
    b_bias_or_none: Tensor | None,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros_or_none: Tensor | None,
    workspace: Tensor,
    b_type_id: int,
    g_idx_or_none: Tensor | None = None,
    perm_or_none: Tensor | None = None,
) -> None:
    _require_open(workspace)
    (weight,) = _weights(
        *(b_q_weight[None], Code.of_vllm(b_type_id), a.dtype, b_scales[None]),
        *(_given(global_scale), _given(b_zeros_or_none, 1), _given(g_idx_or_none, 1)),
    )
    order = _given(perm_or_none)
    result.copy_(product(a if order is None else a[:, order], weight))
    if b_bias_or_none is not None:
        result += channel_scales_in_order(b_bias_or_none)


def _experts(
    result: Tensor,
    a: Tensor,
    b_q_weight: Tensor,
    b_bias_or_none: Tensor | None,
    b_scales: Tensor,
    global_scale: Tensor | None,
    b_zeros_or_none: Tensor | None,
    workspace: Tensor,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_past_padded: Tensor,
    topk_weights: Tensor,
    moe_block_size: int,
    top_k: int,
    mul_topk_weights: bool,
    b_type_id: int,
    g_idx_or_none: Tensor | None = None,
    perm_or_none: Tensor | None = None,
) -> None:
    _require_open(workspace)
    weights = _weights(
        *(b_q_weight, Code.of_vllm(b_type_id), a.dtype, b_scales),
        *(_given(global_scale), _given(b_zeros_or_none), _given(g_idx_or_none)),
    )
    orders, routes = _given(perm_or_none), len(a) * top_k
    tables = (sorted_token_ids, expert_ids, int(num_tokens_past_padded), moe_block_size)
    for expert, rows in sorted_routes(*tables, routes, len(weights)):
        inputs = a[rows // top_k]
        inputs = inputs if orders is None else inputs[:, orders[expert]]
        sums = product(inputs, weights[expert]).to(result.dtype)
        if b_bias_or_none is not None:
            sums += channel_scales_in_order(b_bias_or_none[expert])
        if mul_topk_weights:
            require(topk_weights.dtype == torch.float32, "it would read topk_weights as fp32")
            sums *= packed(topk_weights, "topk_weights", routes, 1)[rows].to(result.dtype)
        result[rows] = sums


# The launcher has checked the sizes against the tensors, and returns `c` if it was given one.
_CHECKED = ("c_or_none", "size_m", "size_n", "size_k", "is_zp_float", "is_k_full", "is_full_k")
_TUNING = ("use_atomic_add", "use_fp32_reduce", "thread_k", "thread_n", "blocks_per_sm")
_TYPES = ("uint4", "uint4b8", "uint8b128", "float8_e4m3fn", "float4_e2m1f")
_DENSE_PROOF = (
    "tests/kernels/quantization/test_marlin_gemm.py::test_marlin_gemm"
    " size_m=1 size_n=64 size_k=128 use_atomic_add=False use_fp32_reduce=True"
)
_EXPERTS_PROOF = "tests/kernels/moe/test_moe.py::test_fused_marlin_moe m=5 n=128 k=256 e=5 topk=2"
CONTRACTS = [
    Contract(
        "marlin_gemm",
        "GEMM",
        "contracts_products.marlin",
        _dense,
        ";".join(f"{_DENSE_PROOF} b_type={each}" for each in _TYPES),
        operation="_C::marlin_gemm",
        tuning=(*_CHECKED, *_TUNING),
    ),
    Contract(
        "moe_wna16_marlin_gemm",
        "MoE",
        "contracts_products.marlin_experts",
        _experts,
        f"{_EXPERTS_PROOF} ep_size=1 b_type=float4_e2m1f;{_EXPERTS_PROOF} ep_size=1 b_type=uint4",
        operation="_moe_C::moe_wna16_marlin_gemm",
        tuning=(*_CHECKED, *_TUNING),
    ),
]
