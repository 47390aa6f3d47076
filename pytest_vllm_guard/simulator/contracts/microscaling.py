"""Has Blackwell's formats, in which 16 or 32 numbers share a scale, and FlashInfer's helpers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pytest_vllm_guard.simulator.contracts.contract import Contract, unless_it_would_be_built
from pytest_vllm_guard.simulator.contracts.multiplying import packed
from pytest_vllm_guard.simulator.contracts.packed_weights import Code
from pytest_vllm_guard.simulator.torch.shadows import FP8_LARGEST, to_fp8

MX_GROUP, NV_GROUP = 32, 16
_FP4 = Code(2, 1, True)
_FP4_LARGEST = 6.0
_EXPONENT_BIAS = 127
_TILE_ROWS, _TILE_COLUMNS = 128, 4


def from_fp4(pairs: Tensor) -> Tensor:
    """The first number of each pair is in its byte's low bits."""
    pairs = pairs.view(torch.uint8).long()
    return _FP4.values_of(torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2))


def scaled(values: Tensor, scales: Tensor) -> Tensor:
    """A group of 32 has a power of two for its scale, and one of 16 has a number in FP8."""
    group, codes = values.shape[-1] // scales.shape[-1], scales.view(torch.uint8)
    factors = powers_of_two(codes) if group == MX_GROUP else codes.view(torch.float8_e4m3fn).float()
    return values.float() * factors.repeat_interleave(group, -1)


def powers_of_two(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.float() - _EXPONENT_BIAS)


def to_mxfp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    groups = rows.float().unflatten(-1, (-1, MX_GROUP))
    exponents = (groups.abs().amax(-1) / FP8_LARGEST).log2().ceil().clamp(min=-_EXPONENT_BIAS)
    values = to_fp8(groups / exponents.exp2()[..., None])
    return values.flatten(-2), (exponents + _EXPONENT_BIAS).to(torch.uint8)


def _to_fp4(rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Returns pairs of numbers, and the scales' bytes. A tie goes to the even number."""
    groups = rows.float().unflatten(-1, (-1, group))
    exact = groups.abs().amax(-1) / _FP4_LARGEST
    exponents = exact.log2().ceil().clamp(min=-_EXPONENT_BIAS) + _EXPONENT_BIAS
    scales = exponents.to(torch.uint8) if group == MX_GROUP else to_fp8(exact).view(torch.uint8)
    sizes = (rows.abs() / scaled(torch.ones_like(rows), scales)).nan_to_num(0, 0)
    binades = sizes.clamp(1, _FP4_LARGEST).log2().floor()
    codes = (2 * binades + (2 * sizes / binades.exp2()).round()).clamp(max=7) + 8 * (rows < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), scales


def rounded_to_nvfp4(rows: Tensor) -> Tensor:
    pairs, scales = _to_fp4(rows, NV_GROUP)
    return scaled(from_fp4(pairs), scales)


def _in_tiles(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % _TILE_ROWS, columns + -columns % _TILE_COLUMNS


def untiled(stored: Tensor, name: str, count: int, rows: int, columns: int) -> Tensor:
    """A tensor core reads scales in tiles of 128 by 4, in which every 32nd row lies together."""
    height, width = _in_tiles(rows, columns)
    shape = (count, height // _TILE_ROWS, width // _TILE_COLUMNS, 32, 4, _TILE_COLUMNS)
    tiles = packed(stored.view(torch.uint8), name, *shape)
    return tiles.transpose(2, 4).reshape(count, height, width)[:, :rows, :columns]


def tiled(scales: Tensor) -> Tensor:
    rows, columns = scales.shape[-2:]
    height, width = _in_tiles(rows, columns)
    whole = pad(scales, (0, width - columns, 0, height - rows))
    tiles = whole.reshape(-1, 4, 32, width // _TILE_COLUMNS, _TILE_COLUMNS)
    return tiles.transpose(1, 3).flatten()


def _interleave(result: Tensor, unswizzled_sf: Tensor) -> None:
    result.copy_(tiled(packed(unswizzled_sf, "its scales", *unswizzled_sf.shape)))


def _room_for_tiles(unswizzled_sf: Tensor, out: Tensor | None = None, **_: Any) -> Tensor:
    height, width = _in_tiles(*unswizzled_sf.shape[-2:])
    size = unswizzled_sf.shape[:-2].numel() * height * width
    return unswizzled_sf.new_empty(size) if out is None else out


def _is_tiled(is_sf_swizzled_layout: bool, sf_swizzle_layout: Any) -> bool:
    if sf_swizzle_layout is None:
        return is_sf_swizzled_layout
    if sf_swizzle_layout.name not in ("layout_128x4", "layout_linear"):
        raise NotImplementedError(f"its scales have the {sf_swizzle_layout.name}")
    return bool(sf_swizzle_layout.name == "layout_128x4")


def _quantise(
    results: Sequence[Tensor],
    input: Tensor,
    is_sf_swizzled_layout: bool,
    sf_swizzle_layout: Any = None,
) -> None:
    rows = pad(input, (0, results[0].shape[-1] - input.shape[-1])).flatten(0, -2)
    values, scales = to_mxfp8(rows)
    results[0].copy_(values.view(results[0].shape))
    is_tiled = _is_tiled(is_sf_swizzled_layout, sf_swizzle_layout)
    results[1].view(-1).copy_(tiled(scales) if is_tiled else scales.flatten())


def _room_for_mxfp8(
    input: Tensor,
    is_sf_swizzled_layout: bool,
    alignment: int,
    sf_swizzle_layout: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    width = input.shape[-1] + -input.shape[-1] % alignment
    sizes = input.shape[:-1].numel(), width // MX_GROUP
    if _is_tiled(is_sf_swizzled_layout, sf_swizzle_layout):
        sizes = _in_tiles(*sizes)
    values = input.new_empty(*input.shape[:-1], width, dtype=torch.float8_e4m3fn)
    return values, input.new_empty(sizes[0] * sizes[1], dtype=torch.uint8)


def _quantise_to_fp4(
    results: Sequence[Tensor],
    input: Tensor,
    global_scale: Tensor | None,
    sf_vec_size: int,
    sf_use_ue8m0: bool,
    is_sf_swizzled_layout: bool,
) -> None:
    if sf_use_ue8m0 != (sf_vec_size == MX_GROUP) or not input.is_contiguous():
        raise NotImplementedError("this kind of scales, or an input that is not contiguous")
    factor = 1 if global_scale is None or sf_use_ue8m0 else global_scale
    pairs, scales = _to_fp4(input.flatten(0, -2).float() * factor, sf_vec_size)
    results[0].copy_(pairs.view(results[0].shape))
    results[1].view(-1).copy_(tiled(scales) if is_sf_swizzled_layout else scales.flatten())


def _room_for_fp4(
    input: Tensor, sf_vec_size: int, is_sf_swizzled_layout: bool, **_: Any
) -> tuple[Tensor, Tensor]:
    sizes = input.shape[:-1].numel(), input.shape[-1] // sf_vec_size
    pairs = input.new_empty(*input.shape[:-1], input.shape[-1] // 2, dtype=torch.uint8)
    return pairs, pairs.new_empty(_in_tiles(*sizes) if is_sf_swizzled_layout else sizes)


def _contract(
    name: str, seam: str, work: Callable[..., None], allocate: Callable[..., Any]
) -> Contract:
    return Contract(
        f"flashinfer::{name}",
        "MoE",
        seam,
        work,
        "tests/kernels/moe/test_ocp_mx_moe.py::test_trtllm_gen_mxfp4_fused_moe"
        " num_experts=32 intermediate_size=256 hidden_size=512 gpu=b200",
        tuning=("out", "alignment", "enable_pdl", "backend"),
        launcher=unless_it_would_be_built(name, allocate),
    )


CONTRACTS = (
    _contract("fp4_quantize", "contracts_blackwell.fp4", _quantise_to_fp4, _room_for_fp4),
    _contract(
        "block_scale_interleave", "contracts_blackwell.interleave", _interleave, _room_for_tiles
    ),
    _contract("mxfp8_quantize", "contracts_blackwell.mxfp8", _quantise, _room_for_mxfp8),
)
