"""Has the contracts of FlashInfer's RMS norms, which are written in the CuTe DSL."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.torch.shadows import widened


def rms_normed(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.rms_norm(widened(rows), weight.shape, widened(weight), eps)


def _require_fit(input: Tensor, weight: Tensor, residual: Tensor | None, out: Tensor) -> None:
    """The compiled kernel's own entry would refuse these, and it is never generated."""
    size = input.shape[-1]
    require(weight.shape == (size,), f"the weight is {list(weight.shape)}, for rows of {size}")
    named = {"input": input, "weight": weight, "residual": residual, "output": out}
    for name, each in ((name, each) for name, each in named.items() if each is not None):
        is_quantised = each is out and out.itemsize == 1
        require(
            each.dtype == input.dtype or is_quantised,
            f"the {name} is {each.dtype}, and the input {input.dtype}",
        )
        require(
            each is weight or each.shape == input.shape,
            f"the {name} is {list(each.shape)}, and the input {list(input.shape)}",
        )
        is_aligned = each.storage_offset() * each.itemsize % math.gcd(16, size * each.itemsize) == 0
        require(
            each.stride(-1) == 1 and is_aligned, f"rows of the {name} are not dense and aligned"
        )


def _norm(
    _: None,
    input: Tensor,
    weight: Tensor,
    eps: float,
    weight_bias: float,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    out: Tensor | None = None,
    output: Tensor | None = None,
) -> None:
    """Each launcher has only some of these. One that has no output writes over its input."""
    target = next(each for each in (out, output, input) if each is not None)
    _require_fit(input, weight, residual, target)
    rows = widened(input)
    if residual is not None:
        rows = rows + residual  # the norm takes the sum before it is rounded
        residual.copy_(rows)
    rows = rms_normed(rows, widened(weight) + weight_bias, eps)
    if scale is not None:
        most = torch.finfo(target.dtype).max
        rows.div_(scale).clamp_(-most, most)
    target.copy_(rows)


def _contract(name: str, seam: str, *tests: str) -> Contract:
    proof = "; ".join(f"flashinfer:tests/utils/test_norm.py::{each}" for each in tests)
    return Contract(f"FlashInfer's {name}", "other", seam, _norm, proof, tuning=("enable_pdl",))


CONTRACTS = (
    _contract("RMS norm", "contracts_attention.norm", "test_norm", "test_gemma_norm"),
    _contract("RMS norm of heads", "contracts_attention.norm_of_heads", "test_qknorm"),
    _contract("RMS norm to fp8", "contracts_attention.norm_to_fp8", "test_norm_quant"),
    _contract(
        "sum and RMS norm",
        "contracts_attention.sum_and_norm",
        "test_fused_add_rmsnorm",
        "test_gemma_fused_add_rmsnorm",
    ),
    _contract(
        "sum and RMS norm to fp8",
        "contracts_attention.sum_and_norm_to_fp8",
        "test_fused_add_rmsnorm_quant",
    ),
)
