"""Does the work of the products that vLLM has for a router's few outputs, or for few rows."""

from __future__ import annotations

from torch import Tensor

from pytest_vllm_guard.simulator.contracts.contract import Contract
from pytest_vllm_guard.simulator.contracts.multiplying import packed, product


def _few_rows(result: Tensor, hidden_states: Tensor, router_weight: Tensor) -> None:
    result.copy_(product(hidden_states, router_weight))


def _skinny(result: Tensor, a: Tensor, b: Tensor, residual: Tensor | None) -> None:
    result.copy_(product(a, b) + (0 if residual is None else residual))


def _in_three_parts(result: Tensor, x: Tensor, weight: Tensor) -> None:
    """It splits each fp32 weight into three of bf16, whose sum is exact."""
    result.copy_(product(x, weight))


def _in_cublas(result: Tensor, input: Tensor, weight: Tensor) -> None:
    result.copy_(
        product(packed(input, "input", *input.shape), packed(weight, "weight", *weight.shape))
    )


CONTRACTS = [
    Contract(
        "vLLM's skinny product",
        "GEMM",
        "contracts_blackwell.skinny",
        _skinny,
        "tests/kernels/test_bf16_skinny_gemm.py::test_cute_residual_epilogue_all_supported_token_counts"
        " gpu=b300",
        tuning=("self", "config"),
    ),
    Contract(
        "router_gemm_bf16_fp32",
        "GEMM",
        "contracts_products.cublas_router",
        _in_cublas,
        "own:tests/support/router_cases.py::test_it_agrees_with_a_linear_layer",
        operation="_moe_C::router_gemm_bf16_fp32",
    ),
    Contract(
        "ll_bf16_gemm",
        "GEMM",
        "contracts_products.router",
        _few_rows,
        "tests/kernels/test_ll_bf16_gemm.py::test_dotprod_small_K",
        tuning=("self", "output_dtype"),
    ),
    Contract(
        "ll_fp32w_gemm",
        "GEMM",
        "contracts_products.wide_router",
        _few_rows,
        "tests/kernels/test_ll_fp32w_gemm.py::test_small_K",
        tuning=("self", "output_dtype"),
    ),
    Contract(
        "sm90_bf16x3_router_gemm",
        "GEMM",
        "contracts_products.split_router",
        _in_three_parts,
        "tests/kernels/test_bf16x3_router_gemm_cutedsl.py::test_sm90_bf16x3_router_gemm_partial_tiles",
        operation="vllm::sm90_bf16x3_router_gemm",
    ),
]
