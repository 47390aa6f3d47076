"""Does the work of Humming's products, with activations of 16 bits, or fp8 ones for MXFP4.

Its launcher reads a compiled kernel, of which a layer has dozens. So none is compiled, and the
launcher's checks are made here. libraries/humming.py has its other kernels executed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.contracts.multiplying import (
    decoded_once,
    packed,
    product,
    sorted_routes,
    spread,
)
from pytest_vllm_guard.simulator.contracts.packed_weights import (
    Code,
    channel_scales_in_order,
    group_scales_in_order,
    unpacked,
)
from pytest_vllm_guard.simulator.libraries.humming import products

_TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float8e4m3": torch.float8_e4m3fn}


def _repack(_: None, inputs: Tensor, outputs: Tensor) -> None:
    """Only the products read its layout, so the words stay as they are."""
    if inputs.numel() != outputs.numel():
        raise NotImplementedError("it also packs or pads the weights")
    outputs.view(-1).copy_(inputs.view(-1))


def _number_for(configs: Tensor, rows: int) -> int:
    """The table has the kernel for each range of rows. All are for one layer."""
    ranges = configs.view(-1, 4).tolist()
    found = [number for low, high, number, _ in ranges if low < rows <= (high or rows)]
    require(found, f"its launcher has no kernel for {rows} rows")
    return int(found[0])


def _shape_of_result(kernel: Any, a: Tensor, top_k: int) -> tuple[int, int]:
    routes = len(a) * (top_k if kernel.gemm_type.value == "indexed" else 1)
    return routes, kernel.shape_n - kernel.pad_shape_n


def _launch(real: Callable[[], Any], /, **given: Any) -> Any:
    if not products:  # an older Humming has compiled its kernels
        return real()
    if given["c"] is not None:
        return None
    kernel, a = products[int(given["configs"][2])], given["a"]
    shape = _shape_of_result(kernel, a, given["top_k"])
    return a.new_empty(shape, dtype=_TYPES[str(kernel.c_dtype)])


def _stored(tensor: Tensor | None, name: str, *shape: int) -> Tensor:
    require(
        tensor is not None
        and tensor.is_contiguous()
        and tensor.numel() == torch.Size(shape).numel(),
        f"its launcher refuses {name}, which should be contiguous and hold {list(shape)}",
    )
    assert tensor is not None
    return tensor.view(shape)


def _scales(kernel: Any, stored: Tensor) -> Tensor:
    experts, outputs, inputs = kernel.num_experts or 1, kernel.shape_n, kernel.shape_k
    is_half = str(kernel.c_dtype) == "float16"
    if kernel.use_fused_e8m0_scale:  # each is an exponent above that of the second scale
        stored = stored.view(torch.uint8).float().exp2()
    if not stored.is_floating_point() or (is_half and stored.dtype == torch.float8_e8m0fnu):
        raise NotImplementedError("its scales are in a type of its own")
    if kernel.is_tensor_weight_scale:
        return _stored(stored, "weight_scale", experts, 1, 1)
    width = kernel.weight_scale_group_size or inputs
    height = kernel.weight_scale_group_size_n if kernel.is_block_weight_scale else 1
    shape = (experts, -(-inputs // width), -(-outputs // height))
    scales = _stored(stored, "weight_scale", *shape).float()
    if kernel.is_channel_weight_scale:
        scales = channel_scales_in_order(scales)
    elif kernel.is_group_weight_scale:
        scales = group_scales_in_order(scales)
    return spread(scales.mT, (outputs, inputs), height, width)


def _zero_points(kernel: Any, stored: Tensor | None) -> Tensor:
    experts, outputs, inputs = kernel.num_experts or 1, kernel.shape_n, kernel.shape_k
    width, bits = kernel.weight_scale_group_size or inputs, max(4, kernel.b_dtype.num_bits)
    words = outputs if kernel.is_fp_zero_point else outputs * bits // 32
    points = _stored(stored, "zero_point", experts, inputs // width, words)
    points = points if kernel.is_fp_zero_point else unpacked(points, bits)
    return spread(group_scales_in_order(points).mT, (outputs, inputs), 1, width)


@decoded_once
def _weights(
    number: int, words: Tensor, scales: Tensor, second: Tensor | None, zeros: Tensor | None
) -> Tensor:
    kernel = products[number]
    experts, outputs, inputs = kernel.num_experts or 1, kernel.shape_n, kernel.shape_k
    kind, bits = kernel.b_dtype, kernel.b_dtype.num_bits
    if kind.is_integer_type:
        code = Code(0, bits, False, 0 if kernel.has_zero_point else 1 << bits - 1)
    else:
        code = Code(kind.exponent_bits, kind.mantissa_bits, kind.is_signed)
    words = _stored(words, "weight", experts, outputs, inputs * bits // 32)
    weights = code.values_of(unpacked(words, bits))
    if code.is_signed and not code.exponent:  # such a float is a sign and a whole number
        weights = torch.where(weights < 0, -weights - (1 << bits - 1), weights)
    if kernel.has_zero_point:
        weights -= _zero_points(kernel, zeros)
    weights *= _scales(kernel, scales)
    if kernel.is_tensor_weight_scale_2:
        weights *= _stored(second, "weight_scale_2", experts, 1, 1)
    elif kernel.is_channel_weight_scale_2:
        stored = _stored(second, "weight_scale_2", experts, outputs)
        weights *= channel_scales_in_order(stored)[..., None]
    return weights[:, : outputs - kernel.pad_shape_n, : inputs - kernel.pad_shape_k]


def _activations(kernel: Any, a: Tensor, scales: Tensor | None) -> Tensor:
    if kernel.a_dtype.num_bits == 16:
        return a
    if not kernel.use_fused_e8m0_scale or scales is None or scales.dtype != torch.float32:
        raise NotImplementedError("its activations are quantised in another way")
    if kernel.use_m_major_input_scale:
        raise NotImplementedError("the scales of its activations are stored by column")
    width = kernel.input_scale_group_size or a.shape[1]
    stored = _stored(scales, "input_scale", len(a), a.shape[1] // width)
    return a.float() * spread(stored, a.shape, 1, width)


def _ranges(kernel: Any, layout: Tensor | None, rows: int) -> Iterator[tuple[int, Tensor]]:
    """The layout has the row at which each expert starts, or the count of its rows."""
    experts = kernel.num_experts
    if kernel.gemm_type.value == "grouped_contiguous":
        edges = _stored(layout, "expert_layout", experts + 1).tolist()
        ranges = [(first, last, rows) for first, last in itertools.pairwise(edges)]
    else:
        counts, room = _stored(layout, "expert_layout", experts).tolist(), rows // experts
        ranges = [(i * room, i * room + count, (i + 1) * room) for i, count in enumerate(counts)]
    for expert, (first, last, end) in enumerate(ranges):
        require(0 <= first <= last <= end, f"it would use the rows {first} to {last} of {end}")
        if first < last:
            yield expert, torch.arange(first, last)


def _multiply(
    result: Tensor | None,
    configs: Tensor,
    a: Tensor,
    b: Tensor,
    bs: Tensor,
    bs2: Tensor | None,
    as_: Tensor | None,
    bzp: Tensor | None,
    bias: Tensor | None,
    c: Tensor | None,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_padded: Tensor,
    expert_layout: Tensor | None,
    locks: Tensor | None,
    top_k: int,
    valid_shape_m: int,
) -> None:
    if not products:
        raise NotImplementedError("this release of Humming has another launcher")
    first = products[int(configs[2])]
    shape = _shape_of_result(first, a, top_k)
    kernel = products[_number_for(configs, valid_shape_m if valid_shape_m > 0 else shape[0])]
    inputs, weights = _activations(kernel, a, as_), _weights(int(configs[2]), b, bs, bs2, bzp)
    out = _stored(result if c is None else c, "outputs", *shape)
    require(
        a.shape[1] == weights.shape[2]
        and (a.dtype, out.dtype) == (_TYPES[str(kernel.a_dtype)], _TYPES[str(kernel.c_dtype)]),
        f"its launcher refuses inputs of {list(a.shape)} in {a.dtype}, or outputs in {out.dtype}",
    )
    require(locks is None or not locks.any(), "its blocks would wait for ever on its locks")
    biases = None
    if kernel.has_bias:
        biases = channel_scales_in_order(_stored(bias, "bias", len(weights), kernel.shape_n))
    if kernel.gemm_type.value == "indexed":
        used = int(packed(num_tokens_padded, "num_tokens_padded", 1))
        block = kernel.block_shape[0]
        work = sorted_routes(sorted_ids, expert_ids, used, block, len(out), len(weights))
    elif kernel.gemm_type.value == "dense":
        work = iter([(0, torch.arange(len(a)))])
    else:
        work = _ranges(kernel, expert_layout, len(a))
    for expert, rows in work:
        sums = product(inputs[rows // (len(out) // len(a))], weights[expert])
        out[rows] = (sums if biases is None else sums + biases[expert, : shape[1]]).to(out.dtype)


_PROOF = "own:tests/support/humming_cases.py::test_a_product"
CONTRACTS = [
    Contract(
        "humming::repack_weight",
        "GEMM",
        "contracts_products.humming_layout",
        _repack,
        _PROOF,
        tuning=("self", "zero_point", "padded_shape_n", "padded_shape_k", "interleave_mode"),
    ),
    *(
        Contract(
            "humming::launch_kernel",
            "GEMM",
            "contracts_products.humming",
            _multiply,
            _PROOF,
            operation=f"humming::launch_kernel{overload}",
            tuning=("should_check_tensor",),
            launcher=_launch,
        )
        for overload in ("", ".out")
    ),
]
