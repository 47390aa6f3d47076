"""Does the work of FlashInfer's FP8 product, for which it picks among cuBLAS, cuDNN and CUTLASS."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import Contract, require
from pytest_vllm_guard.simulator.contracts.multiplying import packed, product, unscaled
from pytest_vllm_guard.simulator.cuda import ledger

_NAME = "fp8_gemm_sm100"


def _multiply(
    _: None,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
) -> None:
    """It takes no strides. The first operand lies row by row, and the second column by column."""
    require(scale_a.dtype == scale_b.dtype == torch.float32, "it would read its scales as fp32")
    (count, inputs, outputs), rows = b.shape, packed(a, "a", *a.shape)
    weights = unscaled(packed(b, "b", count, outputs, inputs))
    scale = packed(scale_a, "scale_a", 1) * packed(scale_b, "scale_b", 1)
    for own, weight, result in zip(rows, weights, packed(out, "out", *out.shape), strict=True):
        result.copy_(product(own, weight) * scale + (0 if bias is None else bias))


def _launch_nothing(_real: Any, /, **_: Any) -> None:
    """Its caller has made the checks. This would only time kernels that are not built."""
    ledger.note_listed("FlashInfer", _NAME)


CONTRACTS = (
    Contract(
        f"flashinfer::{_NAME}",
        "GEMM",
        "contracts_blackwell.fp8_product",
        _multiply,
        "tests/kernels/quantization/test_flashinfer_scaled_mm.py::test_flashinfer_fp8_gemm"
        " gpu=b200",
        tuning=("workspace_buffer", "runner_names"),
        launcher=_launch_nothing,
    ),
)
