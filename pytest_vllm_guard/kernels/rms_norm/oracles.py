"""What RMSNorm must launch, and what it must compute."""

from __future__ import annotations

import math

import torch

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.kernels.comparison import largest_share, row_errors, tolerance
from pytest_vllm_guard.kernels.rms_norm import EPSILON, RmsNormCase
from pytest_vllm_guard.simulator.cuda.log import DeviceLog


def audit_launches(case: RmsNormCase, log: DeviceLog) -> None:
    """Each of vLLM's kernels gives every token a block of its own."""
    for launch in log.launches:
        if "rms_norm" not in launch.kernel and "residual_norm" not in launch.kernel:
            raise HarnessError(f"the launch audit did not expect the kernel {launch.kernel[:160]}")
    blocks = sum(math.prod(launch.grid) for launch in log.launches)
    if blocks != case.tokens:
        raise CheckFailed(
            "launch audit", f"launched {blocks} blocks for {case.tokens} tokens", "blocks"
        )


def normalise(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """The reference, in fp32."""
    wide = hidden.float()
    return wide * (wide.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * weight.float()


def compare(check: str, got: torch.Tensor, expected: torch.Tensor) -> float:
    if got.shape != expected.shape:
        raise CheckFailed(
            check, f"its shape is {tuple(got.shape)}, not {tuple(expected.shape)}", "shape"
        )
    return largest_share(check, row_errors(got, expected), tolerance(got.dtype), "token {}".format)
