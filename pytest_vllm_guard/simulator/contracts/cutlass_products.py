"""Does the work of vLLM's products in CUTLASS: the scaled ones, their experts, and Machete."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.contracts.multiplying import (
    BLOCK,
    decoded_once,
    packed,
    product,
    scaled_by_block,
    scaled_by_group,
    spread,
    unscaled,
)
from pytest_vllm_guard.simulator.contracts.packed_weights import Code, unpacked

_MOST_SWAPPED_ROWS = 64
"""With this few rows, the experts' kernel takes the weights as its left side."""


def _as_read(out: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From Hopper on, the kernels take no strides. The weight gets a row for each output."""
    if torch.cuda.get_device_capability() < (9, 0):
        return out, a, b.T
    return packed(out, "out", *out.shape), packed(a, "a", *a.shape), packed(b, "b", *b.T.shape)


def _sums(a: Tensor, weight: Tensor) -> Tensor:
    """Sums of integers are exact on a GPU, and may not fit in fp32."""
    if a.dtype == torch.int8:
        return a.double() @ unscaled(weight).double().T
    return product(a, unscaled(weight))


def _scaled(
    _: None,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    bias: Tensor | None,
    azp_adj: Tensor | None = None,
    azp: Tensor | None = None,
) -> None:
    out, a, weight = _as_read(out, a, b)
    (rows, inputs), outputs = a.shape, len(weight)
    if a_scales.numel() not in (1, rows) or b_scales.numel() not in (1, outputs):
        groups, blocks = -(-inputs // BLOCK), -(-outputs // BLOCK)
        a = scaled_by_group(a, packed(a_scales, "a_scales", groups, rows).T)
        weight = scaled_by_block(weight, packed(b_scales, "b_scales", blocks, groups), BLOCK)
        out.copy_(product(a, weight))
        return
    sums = _sums(a, weight)
    if azp_adj is not None:  # one zero point for all rows has been multiplied into it already
        sums -= azp_adj.view(1, -1) * (1 if azp is None else azp.view(-1, 1))
    sums *= a_scales.view(-1, 1) * b_scales.view(1, -1)
    out.copy_(sums if bias is None else sums + bias.view(-1))


def _experts(
    _: None,
    out_tensors: Tensor,
    a_tensors: Tensor,
    b_tensors: Tensor,
    a_scales: Tensor,
    b_scales: Tensor,
    expert_offsets: Tensor,
    problem_sizes: Tensor,
    a_strides: Tensor,
    b_strides: Tensor,
    c_strides: Tensor,
    per_act_token: bool,
    per_out_ch: bool,
) -> None:
    (rows, inputs), outputs, experts = a_tensors.shape, out_tensors.shape[1], len(expert_offsets)
    a = packed(a_tensors, "a_tensors", rows, inputs)
    out = packed(out_tensors, "out_tensors", *out_tensors.shape)
    weights = unscaled(packed(b_tensors, "b_tensors", experts, outputs, inputs))
    b_scales = packed(b_scales, "b_scales", experts, outputs if per_out_ch else 1)
    tables = (expert_offsets, problem_sizes, a_strides, b_strides, c_strides)
    require(all(len(each) >= experts for each in tables), "a table is shorter than its experts")
    for expert, (first, sizes, *strides) in enumerate(
        zip(*(each.tolist() for each in tables), strict=False)
    ):
        count, width = sizes[1::-1] if rows <= _MOST_SWAPPED_ROWS else sizes[:2]
        if not count * width:
            continue
        require(
            (width, sizes[2]) == (outputs, inputs),
            f"it would take expert {expert}'s weight of {outputs}x{inputs} for {width}x{sizes[2]}",
        )
        if strides != [inputs, inputs, outputs]:
            raise NotImplementedError("its rows have gaps between them")
        last, held = first + count, min(rows, len(out))
        require(0 <= first < last <= held, f"it would use the rows {first} to {last} of {held}")
        scales = packed(a_scales, "a_scales", last if per_act_token else 1, 1)
        scales = scales[first:] if per_act_token else scales
        out[first:last] = product(a[first:last], weights[expert]) * scales * b_scales[expert]


def _prepack(result: Tensor, B: Tensor) -> None:
    """Only Machete reads its layout, so the words stay as they are."""
    result.copy_(B)


@decoded_once
def _machete_weight(
    words: Tensor, code: Code, scales: Tensor | None, zeros: Tensor | None, group: int
) -> Tensor:
    weight = code.values_of(unpacked(words.T, code.bits))
    if scales is None:
        return weight
    weight = weight.to(scales.dtype) * spread(scales.T, weight.shape, 1, group)
    return (weight if zeros is None else weight + spread(zeros.T, weight.shape, 1, group)).float()


def _machete(
    result: Tensor,
    A: Tensor,
    B: Tensor,
    b_type: int,
    group_scales: Tensor | None,
    group_zeros: Tensor | None,
    group_size: int | None,
    channel_scales: Tensor | None,
    token_scales: Tensor | None,
) -> None:
    code, inputs = Code.of_vllm(b_type), A.shape[1]
    words = packed(B, "B", inputs * code.bits // 32, B.shape[1])
    group = inputs if group_size in (None, -1) else group_size
    sums = product(A, _machete_weight(words, code, group_scales, group_zeros, group))
    if channel_scales is not None and token_scales is not None:
        sums *= token_scales.view(-1, 1) * channel_scales.view(1, -1)
    result.copy_(sums)


_TESTS = "tests/kernels/quantization/test_cutlass_scaled_mm.py"
_MACHETES_PROOF = (
    "tests/kernels/quantization/test_machete_mm.py::test_machete_heuristic shape=(1,128,128)"
)
CONTRACTS = [
    Contract(
        "cutlass_scaled_mm",
        "GEMM",
        "contracts_products.scaled",
        _scaled,
        f"{_TESTS}::test_cutlass_fp8_gemm m=33 n=384 k=256;"
        f"{_TESTS}::test_cutlass_fp8_blockwise_scale_gemm m=35 n=384 k=256;"
        f"{_TESTS}::test_cutlass_subset gpu=a100",
        operation="_C::cutlass_scaled_mm",
    ),
    Contract(
        "cutlass_scaled_mm_azp",
        "GEMM",
        "contracts_products.zero_points",
        _scaled,
        f"{_TESTS}::test_cutlass_int8_azp",
        operation="_C::cutlass_scaled_mm_azp",
    ),
    Contract(
        "cutlass_moe_mm",
        "MoE",
        "contracts_products.grouped",
        _experts,
        f"{_TESTS}::test_cutlass_fp8_group_gemm num_experts=8",
        operation="_C::cutlass_moe_mm",
    ),
    Contract(
        "machete_prepack_B",
        "GEMM",
        "contracts_products.machete_layout",
        _prepack,
        _MACHETES_PROOF,
        operation="_C::machete_prepack_B",
        tuning=("a_type", "b_type", "group_scales_type"),
    ),
    Contract(
        "machete_mm",
        "GEMM",
        "contracts_products.machete",
        _machete,
        _MACHETES_PROOF,
        operation="_C::machete_mm",
        tuning=("out_type", "schedule"),
    ),
]
