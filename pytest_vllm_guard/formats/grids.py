"""The values that each narrow number type can hold."""

from __future__ import annotations

import torch

LARGEST = {"fp8": 448.0, "fp4": 6.0, "int8": 127.0, "int4": 7.0}
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def nearest(values: torch.Tensor, number: str) -> torch.Tensor:
    """Rounds float32 values to a number type, with ties to even, and saturates."""
    top = LARGEST[number]
    if number.startswith("int"):
        return values.round().clamp(-top - 1, top)
    values = values.clamp(-top, top)
    if number == "fp8":
        return values.to(torch.float8_e4m3fn).float()
    step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return (values / step).round() * step


def power_of_two_above(values: torch.Tensor) -> torch.Tensor:
    """The result is exact, which a logarithm's would not be on every machine."""
    fraction, exponent = torch.frexp(values)
    return torch.ldexp(torch.ones_like(values), exponent - (fraction == 0.5).int())
