"""Chooses a weight's scales, and rounds it to codes.

A tool takes the tightest scales, which for seeded weights are nearly equal. Ours leave varying
room, so that a scale in the wrong place changes the answer.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy
import torch

from pytest_vllm_guard.formats.grids import LARGEST, nearest, power_of_two_above
from pytest_vllm_guard.formats.naming import family_of
from pytest_vllm_guard.formats.schemes import ALL, Scheme, unknown

_MOST_ROOM = {"fp8": 8.0, "int8": 3.0, "int4": 1.5, "fp4": 1.5}
_SMALLEST_NORMAL_FP8 = 2.0**-6
# No seeded activation is larger. Integers have little range to spare.
_LARGEST_INPUT = {"fp8": 100.0, "fp4": 100.0 / LARGEST["fp8"], "int8": 12.0}


@dataclass(frozen=True)
class Encoded:
    scheme: Scheme
    codes: torch.Tensor
    """These are values of the scheme's number type, in float32. Integers are signed."""
    scales: torch.Tensor
    """There is one for each block. With `overall`, they are values of FP8."""
    zeros: torch.Tensor
    overall: float
    groups: torch.Tensor
    """This gives the block of each column."""
    input_scale: float | None
    dtype: torch.dtype
    plain: torch.Tensor


def drawn(name: str, shape: tuple[int, ...] = ()) -> torch.Tensor:
    """Returns numbers from 0 to 1 that depend on the name alone, with any release of torch."""
    stream = hashlib.shake_128(name.encode()).digest(2 * int(numpy.prod(shape)))
    numbers = numpy.frombuffer(stream, "<u2").astype(numpy.float32)
    return torch.from_numpy(numbers).reshape(shape) / 2**16


def storable(scales: torch.Tensor) -> torch.Tensor:
    """An engine may keep scales in either 16-bit type, so they must be exact in both."""
    return scales.clamp(min=2.0**-20).bfloat16().half().float()


def _blocks(weight: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    padding = (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows)
    padded = torch.nn.functional.pad(weight, padding)
    return padded.reshape(len(padded) // rows, rows, -1, columns)


def _room(module: str, scheme: Scheme, shape: tuple[int, ...]) -> torch.Tensor:
    if scheme.number == "fp8" and scheme.block[0] > 1:
        # A small weight has too few blocks to leave it to chance that neighbours differ.
        places = 2 * torch.arange(shape[0])[:, None] + torch.arange(shape[1])
        return 2.0 ** ((places + int(4 * drawn(module))) % 4)
    return 1 + (_MOST_ROOM[scheme.number] - 1) * drawn(module, shape)


def _fp8_codes(values: torch.Tensor, survive_thirds: bool) -> torch.Tensor:
    """The codes stay exact when an engine moves them to a scale up to 64 times as large."""
    codes = nearest((values * 8).round() / 8, "fp8")
    if not survive_thirds:
        return codes
    fraction, exponent = torch.frexp(codes)
    eighths = (fraction * 8).round()
    # Times 1.5, seven eighths would need one more bit than FP8 has.
    eighths = torch.where(eighths.abs() == 7, 6 * eighths.sign(), eighths)
    return torch.ldexp(eighths / 8, exponent)


def encode(module: str, weight: torch.Tensor, scheme: Scheme, family: dict[str, float]) -> Encoded:
    """`family` has the largest magnitude in each module that may be fused with this one."""
    height, width = weight.shape
    rows, columns = scheme.block[0] or height, scheme.block[1] or width
    if rows == 1 and width % columns:
        raise unknown(f"groups of {columns} in {module}, which has {width} inputs")
    shared, top = family_of(module), LARGEST[scheme.number]
    order = torch.arange(width)
    if scheme.shuffled_groups:
        order = drawn(f"{shared} order", (width,)).argsort(stable=True)
    groups = order.argsort() // columns
    blocks = _blocks(weight.float()[:, order], rows, columns)
    low, high = blocks.amin((1, 3)).clamp(max=0), blocks.amax((1, 3)).clamp(min=0)
    largest = max(family.values()) or 1.0
    tight = torch.maximum(high, -low) / top if scheme.symmetric else (high - low) / (2 * top)
    tight = torch.where(tight > 0, tight, largest / top)
    scales = tight * _room(module, scheme, tight.shape)

    overall, survive_thirds = 1.0, False
    if scheme.scale_type == "fp8":
        # The format has one overall scale for a fused family.
        overall = float(storable(largest / top / LARGEST["fp8"] * (2 + 2 * drawn(shared))))
        scales = nearest(scales / overall, "fp8").clamp(min=_SMALLEST_NORMAL_FP8)
    elif scheme.scale_type == "power_of_two":
        scales = power_of_two_above(scales)
    elif scheme.number == "fp8" and scheme.block == (ALL, ALL):
        # An engine moves fused shards to their largest scale, so the ratios are powers of two.
        base = storable(largest / top * (1.01 + drawn(shared)))
        scales = base.reshape(1, 1) * 2 ** (sorted(family).index(module) % 4)
    elif scheme.number == "fp8" and rows > 1:
        # DeepGEMM may move blocks to scales that are powers of two. These are none, so that
        # forgetting to move the codes shows, and yet the move loses nothing.
        scales, survive_thirds = 1.5 * power_of_two_above(scales), True
    else:
        scales = storable(scales)

    zeros = torch.zeros_like(scales)
    if not scheme.symmetric:
        # GPTQ stores a zero point less one, so the lowest is left out.
        zeros = ((-low / scales).round() - top - 1).clamp(-top, top)

    def spread(by_block: torch.Tensor) -> torch.Tensor:
        return by_block[torch.arange(height) // rows][:, groups]

    steps, offsets = spread(scales) * overall, spread(zeros)
    values = weight.float() / steps + offsets
    if scheme.number == "fp8":
        codes = _fp8_codes(values, survive_thirds)
    else:
        codes = nearest(values, scheme.number)
    input_scale = None
    if scheme.inputs and scheme.static_inputs:
        ceiling = _LARGEST_INPUT[scheme.number] * (1 + drawn(f"{shared} input"))
        input_scale = float(storable(ceiling / top))
    plain = (codes - offsets) * steps
    return Encoded(scheme, codes, scales, zeros, overall, groups, input_scale, weight.dtype, plain)
