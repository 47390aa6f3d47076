"""Proves our contract for a router's product in cuBLAS, which upstream does not test."""

import pytest
import torch
from vllm import _custom_ops


@pytest.mark.parametrize(("tokens", "experts"), [(1, 8), (17, 72), (64, 64)])
def test_it_agrees_with_a_linear_layer(tokens, experts):
    torch.manual_seed(0)
    rows, weight = torch.randn(tokens + experts, 256).bfloat16().cuda().split([tokens, experts])
    expected = torch.nn.functional.linear(rows.float(), weight.float())
    torch.testing.assert_close(_custom_ops.router_gemm_bf16_fp32(rows, weight), expected)
