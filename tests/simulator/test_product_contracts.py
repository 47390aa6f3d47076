"""The contracts of products refuse what would be a fault. Upstream's tests prove their numbers."""

from types import SimpleNamespace

import pytest
import torch

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.simulator.contracts import every_contract, fused_experts, humming
from pytest_vllm_guard.simulator.contracts.multiplying import unscaled
from pytest_vllm_guard.simulator.contracts.packed_weights import Code

WORK = {each.name: each.work for each in every_contract()}
CONTIGUOUS = "deep_gemm::m_grouped_fp8_gemm_nt_contiguous"
MASKED = "deep_gemm::m_grouped_fp8_gemm_nt_masked"
CUTE, CUTLASS = "flashinfer::cute_dsl_fused_moe_bf16", "flashinfer::cutlass_fused_moe"
MARLIN, HUMMING = "moe_wna16_marlin_gemm", "humming::launch_kernel"
UINT4B8 = 4 << 8 | 8 << 17
WIDTH = 128


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape).to(dtype)


def fp8(*shape):
    return ones(*shape, dtype=torch.float8_e4m3fn)


def unwritten(*shape):
    return torch.full(shape, -1.0, dtype=torch.bfloat16)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def nines(*shape):
    """Each 4 bits hold 9, which is the weight 1."""
    return torch.full(shape, 0x99, dtype=torch.uint8).view(torch.int32)


def humming_kernel(kind):
    return SimpleNamespace(
        **{"num_experts": 2, "shape_n": WIDTH, "shape_k": WIDTH, "pad_shape_n": 0},
        **{"pad_shape_k": 0, "block_shape": (4,), "gemm_type": SimpleNamespace(value=kind)},
        **dict.fromkeys(["has_zero_point", "has_bias", "is_tensor_weight_scale_2"], False),
        use_fused_e8m0_scale=False,
        **{"is_channel_weight_scale_2": False, "is_tensor_weight_scale": True},
        **dict.fromkeys(["a_dtype", "c_dtype"], type("Type", (str,), {"num_bits": 16})("bfloat16")),
        b_dtype=SimpleNamespace(num_bits=4, is_integer_type=True),
    )


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    kernels = [humming_kernel("indexed"), humming_kernel("grouped_contiguous")]
    monkeypatch.setattr(humming, "products", kernels)
    monkeypatch.setattr(fused_experts, "_activated", lambda sums, *_: sums[:, :WIDTH] / WIDTH)


def sound_call(name):
    """Returns an output and the arguments with which its first two rows become WIDTH."""
    out, routes = unwritten(2, WIDTH), ints(0, 2, 2, 2, 1, 2, 2, 2)
    weights = (fp8(2, WIDTH, WIDTH), torch.ones(2, 1, 1))
    choices = {"token_selected_experts": ints([0, -1], [5, 1])}
    choices["token_final_scales"] = torch.ones(2, 2)
    calls = {
        "cutlass_scaled_mm": {
            **{"out": out, "a": fp8(2, WIDTH), "b": fp8(WIDTH, WIDTH).T, "bias": None},
            **{"a_scales": torch.ones(1), "b_scales": torch.ones(1)},
        },
        "cutlass_moe_mm": {
            **{"out_tensors": out, "a_tensors": fp8(2, WIDTH), "b_tensors": weights[0]},
            **{"a_scales": torch.ones(2), "b_scales": torch.ones(2), "per_out_ch": False},
            **{"expert_offsets": ints(0, 1), "problem_sizes": ints(*[[WIDTH, 1, WIDTH]] * 2)},
            **dict.fromkeys(["a_strides", "b_strides", "c_strides"], ints(WIDTH, WIDTH)),
            "per_act_token": True,
        },
        CONTIGUOUS: {
            **{"a": (fp8(2, WIDTH), torch.ones(2, 1)), "b": weights, "d": out},
            **{"layout": ints(0, 1), "alignment": 1},
        },
        MASKED: {
            **{"a": (fp8(2, 1, WIDTH), torch.ones(2, 1, 1)), "b": weights, "d": out[:, None]},
            **{"counts": ints(1, 1), "_expected": 1},
        },
        MARLIN: {
            **{"a": ones(2, WIDTH), "b_q_weight": nines(2, WIDTH // 16, WIDTH * 8), "top_k": 1},
            **dict.fromkeys(["b_bias_or_none", "global_scale", "b_zeros_or_none"]),
            **{"b_scales": ones(2, 1, WIDTH), "workspace": ints(0), "b_type_id": UINT4B8},
            **{"sorted_token_ids": routes, "expert_ids": ints(0, 1), "moe_block_size": 4},
            **{"num_tokens_past_padded": ints(8), "topk_weights": torch.ones(2, 1)},
            "mul_topk_weights": True,
        },
        HUMMING: {
            **{"configs": ints(0, 16, 0, 0), "a": ones(2, WIDTH), "b": nines(2, WIDTH, WIDTH // 2)},
            **{"bs": torch.ones(2), "c": out, "locks": ints(0), "top_k": 1, "valid_shape_m": 0},
            **dict.fromkeys(["bs2", "as_", "bzp", "bias", "expert_layout"]),
            **{"sorted_ids": routes, "expert_ids": ints(0, 1), "num_tokens_padded": ints(8)},
        },
        CUTE: {
            **{"x": ones(2, WIDTH), "w1_weight": ones(2, 2 * WIDTH, WIDTH), **choices},
            **{"w2_weight": ones(2, WIDTH, WIDTH), "num_experts": 2, "top_k": 2},
            **dict.fromkeys(["num_local_experts", "situ_beta", "situ_linear_beta"]),
            **dict.fromkeys(["swiglu_alpha", "swiglu_beta", "swiglu_limit", "activation_type"]),
            "local_expert_offset": 0,
        },
        CUTLASS: {
            **{"input": ones(2, WIDTH), "fc1_expert_weights": fp8(2, 2 * WIDTH, WIDTH), **choices},
            **{"fc2_expert_weights": weights[0], "use_deepseek_fp8_block_scale": True},
            **{"quant_scales": [torch.ones(2, 2, 1), weights[1]], "ep_rank": 0},
            **dict.fromkeys(["swiglu_alpha", "swiglu_beta", "swiglu_limit", "activation_type"]),
        },
    }
    return out, calls[name]


FAULTS = [
    ("cutlass_scaled_mm", {"a": fp8(1, WIDTH).expand(2, -1)}, "256 elements of a"),
    ("cutlass_moe_mm", {"expert_offsets": ints(0, 2)}, "rows 2 to 3 of 2"),
    ("cutlass_moe_mm", {"problem_sizes": ints(*[[1, WIDTH, WIDTH]] * 2)}, "for 1x128"),
    ("cutlass_moe_mm", {"a_strides": ints(WIDTH)}, "shorter than its experts"),
    ("cutlass_moe_mm", {"a_scales": torch.ones(1)}, "of a_scales"),
    (CONTIGUOUS, {"layout": ints(0, 2)}, "not among its 2"),
    (CONTIGUOUS, {"alignment": 2}, "they have several"),
    (CONTIGUOUS, {"layout": ints(1, 3), "use_psum_layout": True}, "rows 1 to 3 of 2"),
    (MASKED, {"counts": ints(1, 2)}, "2 rows of an expert that has 1"),
    (MARLIN, {"workspace": ints(1)}, "locks"),
    (MARLIN, {"num_tokens_past_padded": ints(12)}, "12 routes"),
    (MARLIN, {"expert_ids": ints(0, -1)}, "not among its 2"),
    (MARLIN, {"sorted_token_ids": ints(0, 2, 2, 2, -1, 2, 2, 2)}, "negative"),
    (MARLIN, {"topk_weights": ones(2, 1)}, "as fp32"),
    (MARLIN, {"g_idx_or_none": ones(2, WIDTH, dtype=torch.int32)}, "scales of a group"),
    (HUMMING, {"valid_shape_m": 17}, "no kernel for 17 rows"),
    (HUMMING, {"bs": torch.ones(3)}, "refuses weight_scale"),
    (HUMMING, {"a": ones(2, 64)}, "refuses inputs"),
    (HUMMING, {"locks": ints(1)}, "locks"),
    (HUMMING, {"configs": ints(0, 16, 1, 0), "expert_layout": ints(0, 1, 3)}, "rows 1 to 3 of 2"),
    (CUTE, {"num_experts": 3}, "weights of 3 experts"),
    (CUTLASS, {"token_selected_experts": ints([0, 1], [0, 1]).long()}, "as int32"),
    (CUTLASS, {"token_final_scales": ones(2, 2)}, "as fp32"),
    (CUTLASS, {"input": ones(WIDTH, 2).T}, "not contiguous"),
    (CUTLASS, {"quant_scales": [torch.ones(2, 1, 1)] * 2}, "of quant_scales"),
]


@pytest.mark.parametrize("name", dict.fromkeys(each[0] for each in FAULTS))
def test_a_sound_call_is_computed(name):
    out, arguments = sound_call(name)
    WORK[name](out, **arguments)
    assert (out == WIDTH).all()


@pytest.mark.parametrize(("name", "change", "text"), FAULTS, ids=[each[2] for each in FAULTS])
def test_a_fault_of_the_caller_is_reported(name, change, text):
    out, arguments = sound_call(name)
    with pytest.raises(CheckFailed, match=text):
        WORK[name](out, **arguments | change)


def test_rows_that_no_expert_has_are_left_alone():
    out, arguments = sound_call(MASKED)
    WORK[MASKED](out, **arguments | {"counts": ints(0, 1)})
    assert out[:, 0].tolist() == [-1, WIDTH]


def test_block_scales_are_read_by_column_whatever_their_strides():
    out, scales = unwritten(2, WIDTH), torch.tensor([[1.0, 2.0], [4.0, 8.0]])
    a, b = fp8(2, 2 * WIDTH), fp8(WIDTH, 2 * WIDTH).T
    WORK["cutlass_scaled_mm"](None, out, a, b, scales, torch.ones(2, 1), None)
    assert (out[:, 0] / WIDTH).tolist() == [1 + 4, 2 + 8]


def test_a_weight_that_changes_in_place_is_decoded_again():
    weight = ones(4, 4)
    assert unscaled(weight) is unscaled(weight)
    weight[3, 3] = 2
    assert unscaled(weight)[3, 3] == 2


def test_the_codes_of_fp8_mean_what_torch_says():
    codes = torch.arange(256)
    expected = codes.byte().view(torch.float8_e4m3fn).float()
    is_number = expected.isfinite()
    assert Code(4, 3, True).values_of(codes)[is_number].equal(expected[is_number])


def test_an_older_router_sums_in_fp32():
    out, rows = torch.empty(1, 1), torch.tensor([[256.0, 1.0]], dtype=torch.bfloat16)
    WORK["router_gemm_bf16_fp32"](out, rows, ones(1, 2))
    assert out.item() == 257
