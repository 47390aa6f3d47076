"""Cases for the runner of tests in Humming's own package, which prove our contract for it."""

import pytest
from humming.config import ComputeConfig, GemmType, LayerConfig
from humming.kernel.humming import HummingKernel
from humming.testing.runner import TEST_TUNING_SOURCE_ENV, KernelTestCase, KernelTestRunner

from pytest_vllm_guard.simulator.libraries.humming import products

NVFP4 = {"b_dtype": "float4e2m1", "bs_dtype": "float8e4m3", "weight_scale_group_size": 16}
INT4 = {"b_dtype": "uint4", "weight_scale_group_size": 32}
MXFP4 = {"b_dtype": "float4e2m1", "bs_dtype": "float8e8m0", "weight_scale_group_size": 32}
CASES = {
    "fp8 inputs": ("grouped_contiguous", MXFP4 | {"num_experts": 2, "a_dtype": "float8e4m3"}),
    "int4": ("indexed", INT4 | {"num_experts": 2}),
    "zero points": ("dense", INT4 | {"has_zero_point": True, "has_bias": True}),
    "padded": ("grouped_masked", INT4 | {"num_experts": 2, "pad_shape_n": 64}),
    "nvfp4": ("grouped_contiguous", NVFP4 | {"num_experts": 2, "weight_scale_2_type": "tensor"}),
    "sign and size": ("dense", INT4 | {"b_dtype": "float4e0m3"}),
    "channels": ("dense", {"b_dtype": "uint4"}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_product(name, monkeypatch):
    monkeypatch.setenv(TEST_TUNING_SOURCE_ENV, "heuristic")
    monkeypatch.setattr(HummingKernel, "_id2kernel", products)
    # Only a compiled kernel knows the size of its shared memory.
    monkeypatch.setattr(HummingKernel, "assert_smem_size_matches_estimate", lambda _: None)
    kind, layer = CASES[name]
    case = KernelTestCase(
        name=name,
        layer_config=LayerConfig(
            shape_n=256, shape_k=128, c_dtype="bfloat16", **{"a_dtype": "bfloat16"} | layer
        ),
        compute_config=ComputeConfig(gemm_type=GemmType(kind)),
        top_k=1 if kind == "dense" else 2,
    )
    assert len(KernelTestRunner(case).run([1, 30])) == 2
