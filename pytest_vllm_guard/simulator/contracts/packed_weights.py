"""Reads weights of a few bits each, and the scales that are stored in a tensor core's order."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Code(NamedTuple):
    """This says what the bits of one weight mean. An integer has no exponent."""

    exponent: int
    mantissa: int
    is_signed: bool
    offset: int = 0

    @classmethod
    def of_vllm(cls, scalar_type: int) -> Code:
        """vLLM packs these fields into the number that its operations take for a type."""
        exponent, mantissa = scalar_type & 0xFF, scalar_type >> 8 & 0xFF
        return cls(exponent, mantissa, bool(scalar_type >> 16 & 1), scalar_type >> 17 & 0xFFFFFFFF)

    @property
    def bits(self) -> int:
        return self.exponent + self.mantissa + self.is_signed

    def values_of(self, codes: Tensor) -> Tensor:
        every = torch.arange(1 << self.bits)
        top = 1 << self.exponent + self.mantissa
        if not self.exponent:
            return (every - 2 * (every & top) - self.offset).float()[codes]
        exponents, steps = (every & top - 1) >> self.mantissa, 1 << self.mantissa
        sizes = every % steps / steps + (exponents > 0)
        sizes = sizes * 2.0 ** (exponents.clamp(min=1) + 1 - (1 << self.exponent - 1))
        return torch.where(every >= top, -sizes, sizes)[codes]


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Splits each 32-bit word along the last dimension, with its lowest bits first."""
    if 32 % bits:
        raise NotImplementedError(f"its weights have {bits} bits")
    shifts = torch.arange(0, 32, bits, dtype=torch.int32)
    return (words[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def in_order(stored: Tensor, *digits: int, order: tuple[int, ...]) -> Tensor:
    """Undoes a permutation of the last dimension, which swaps the digits of a place in each run."""
    runs = stored.reshape(-1, *digits).permute(0, *(1 + each for each in order))
    return runs.reshape(stored.shape)


def group_scales_in_order(stored: Tensor) -> Tensor:
    """Of each 64 outputs, a thread holds every eighth, and loads their scales together."""
    return in_order(stored, 8, 8, order=(1, 0))


def channel_scales_in_order(stored: Tensor) -> Tensor:
    """What is applied to the sums follows their layout: a thread has 2 outputs of each 8, in 32."""
    return in_order(stored, 4, 4, 2, order=(1, 0, 2))
