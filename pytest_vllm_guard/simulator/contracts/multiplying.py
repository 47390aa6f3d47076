"""Has the arithmetic that the contracts of products and experts share."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import require
from pytest_vllm_guard.simulator.torch.shadows import FP8_LARGEST, to_fp8, widened

BLOCK = 128
"""One scale of FP8 by block serves this many columns, and this many rows of a weight."""
_MOST_REMEMBERED_BYTES = 1 << 28

_remembered: dict[tuple[Any, ...], tuple[list[bytes], Tensor]] = {}


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """The weight has a row for each output, as that of a linear layer has."""
    return widened(rows) @ widened(weight).T


def packed(tensor: Tensor, name: str, *shape: int) -> Tensor:
    """Returns what a kernel sees that gets only the tensor's address, and takes no strides."""
    needed, held = math.prod(shape), _extent(tensor)
    require(needed <= held, f"it would use {needed} elements of {name}, which has {held}")
    return tensor.as_strided((needed,), (1,)).view(shape)


def _extent(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def decoded_once(decode: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decoding weights costs more than using them. Their bytes are still compared at each call."""

    @functools.wraps(decode)
    def decoded(*arguments: Any) -> Tensor:
        key = (decode, *map(_identity, arguments))
        tensors = (each for each in arguments if isinstance(each, Tensor))
        contents = [ctypes.string_at(t.data_ptr(), _extent(t) * t.itemsize) for t in tensors]
        if key not in _remembered or _remembered[key][0] != contents:
            if sum(each.nbytes for _, each in _remembered.values()) > _MOST_REMEMBERED_BYTES:
                _remembered.clear()
            _remembered[key] = contents, decode(*arguments)
        return _remembered[key][1]

    return decoded


def _identity(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    return value


def spread(scales: Tensor, shape: Sequence[int], height: int, width: int) -> Tensor:
    """Repeats each scale over its block of this height and width."""
    rows, columns = shape[-2:]
    wide = scales.repeat_interleave(width, -1)[..., :columns]
    return wide if height == 1 else wide.repeat_interleave(height, -2)[..., :rows, :]


def scaled_by_group(rows: Tensor, scales: Tensor) -> Tensor:
    return rows.float() * spread(scales, rows.shape, 1, BLOCK)


@decoded_once
def scaled_by_block(weight: Tensor, scales: Tensor, height: int) -> Tensor:
    return weight.float() * spread(scales, weight.shape, height, BLOCK)


@decoded_once
def unscaled(weight: Tensor) -> Tensor:
    return weight.to(torch.float32, copy=True)


def rounded_by_group(rows: Tensor) -> Tensor:
    """Rounds each group of a row to FP8, with a scale that fits its largest value."""
    groups = rows.float().unflatten(-1, (-1, BLOCK))
    factors = FP8_LARGEST / groups.abs().amax(-1, keepdim=True).clamp(min=1e-10)
    return (to_fp8(groups * factors).float() / factors).flatten(-2)


def rows_by_expert(experts: Tensor, count: int) -> Iterator[tuple[int, Tensor]]:
    """Yields each of the first `count` experts that is named, with the places that name it."""
    ordered, places = experts.flatten().sort(stable=True)
    named, sizes = ordered.unique_consecutive(return_counts=True)
    for expert, rows in zip(named.tolist(), places.split(sizes.tolist()), strict=True):
        if 0 <= expert < count:
            yield expert, rows


def sorted_routes(
    sorted_ids: Tensor, expert_ids: Tensor, used: int, block: int, routes: int, experts: int
) -> Iterator[tuple[int, Tensor]]:
    """Yields each expert with its routes, from the tables that `moe_align_block_size` writes.

    A route is a token's number times top-k, plus the choice's. Larger numbers are padding.
    """
    blocks = used // block
    require(
        0 <= used <= sorted_ids.numel() and blocks <= expert_ids.numel(),
        f"it would read {used} routes in blocks of {block}, from a table of "
        f"{sorted_ids.numel()} routes and {expert_ids.numel()} blocks",
    )
    listed = sorted_ids[: blocks * block].long()
    is_real = listed < routes
    owners, listed = expert_ids[:blocks].repeat_interleave(block)[is_real], listed[is_real]
    require((listed >= 0).all(), "it would read a row before the first, as a route is negative")
    require(
        ((owners >= 0) & (owners < experts)).all(),
        f"it would read the weights of an expert that is not among its {experts}",
    )
    for expert, places in rows_by_expert(owners, experts):
        yield expert, listed[places]
