"""Compares an output with its fp32 reference, by one rule for every kernel family."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pytest_vllm_guard.datatypes.errors import CheckFailed

RELATIVE = " of the row's largest value"


def tolerance(
    output_dtype: torch.dtype, multiplies_in_fp8: bool = False, roundings: int = 3
) -> float:
    """Returns the error allowed, as a share of the largest element in the reference's row.

    One kernel may round three times: its factors, its partial results and its output. In fp8 the
    factors' rounding swamps the rest.
    """
    if multiplies_in_fp8:
        return float(torch.finfo(torch.float8_e4m3fn).eps)
    return roundings * float(torch.finfo(output_dtype).eps)


def row_errors(got: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Returns each row's largest error over its largest value, or over 1 if it should be zeros."""
    scales = expected.abs().amax(-1)
    return (got.float() - expected).abs().amax(-1) / scales.masked_fill(scales == 0, 1)


def largest_share(
    check: str,
    errors: torch.Tensor,
    limits: torch.Tensor | float,
    name_place: Callable[..., str],
    unit: str = RELATIVE,
    code: str = "off",
) -> float:
    """Fails if an error is over its limit. `name_place` is given the worst error's indices."""
    if isinstance(limits, float):
        limits = torch.full_like(errors, limits)
    shares = (errors / limits).nan_to_num(torch.inf, torch.inf)
    if (share := float(shares.max())) > 1:
        place = tuple((shares == share).nonzero()[0].tolist())
        off = f"{errors[place]:.4f}"
        message = f"{name_place(*place)} is off by {off}{unit}; {limits[place]:.4f} is allowed"
        raise CheckFailed(check, message, code, off_by=off)
    return share
