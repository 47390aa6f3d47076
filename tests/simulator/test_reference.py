"""The reference and the inputs, on CPU tensors. They decide every result that has numbers."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch

from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.kernels.attention import reference
from pytest_vllm_guard.kernels.attention.inputs import Inputs, PageTable
from pytest_vllm_guard.kernels.comparison import tolerance
from pytest_vllm_guard.kernels.rms_norm import oracles as rms_norm

CPU = SimpleNamespace(
    device="cpu",
    runs_kernels=True,
    target=PROFILES["b200"].simulated(),
    direct=lambda tensor: tensor,
)
CASE = AttentionCase(
    "paged_prefill", "fa2", (5, 0, 300), (70, 40, 333), head_size=64, query_heads=4, kv_heads=2
)


def torch_attention(case, inputs, mask_shift=0, keys=None, dropped=0):
    """torch's own attention, rounded as a kernel's output is."""
    keys = inputs.keys if keys is None else keys
    outputs = []
    for query, key, value in zip(
        inputs.query.split(case.query_lens),
        keys.split(case.kv_lens),
        inputs.values.split(case.kv_lens),
        strict=True,
    ):
        offset = len(key) - len(query)
        mask = torch.ones(len(query), len(key), dtype=torch.bool).tril(offset + mask_shift)
        if case.window is not None:
            mask = mask.triu(offset - case.window)
        mask[:, len(key) - dropped :] = False
        by_head = [tensor.float().transpose(0, 1) for tensor in (query, key, value)]
        output = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs).to(inputs.output_dtype)


def compare(case, inputs, output, sums=None):
    allowed = tolerance(inputs.output_dtype, multiplies_in_fp8=False)
    tensors = (inputs.query, inputs.keys, inputs.values, output)
    return reference.compare(case, *tensors, allowed, sums)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": "fp16"},
        {"dtype": "fp8"},
        {"window": 9},
        {"shared_prefix": 33},
        *({"logits": logits} for logits in ("huge", "very_negative", "page_edge")),
    ],
)
def test_accepts_torchs_attention(changes):
    case = dataclasses.replace(CASE, **changes)
    inputs = Inputs(case, CPU)
    assert 0 < compare(case, inputs, torch_attention(case, inputs)) < 0.5


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda i: torch_attention(CASE, i, mask_shift=-1), id="mask off by one"),
        pytest.param(lambda i: torch_attention(CASE, i).flip(1), id="swapped heads"),
        pytest.param(lambda i: torch_attention(CASE, i)[1:], id="a row short"),
        pytest.param(lambda i: torch_attention(CASE, i, dropped=6), id="last page dropped"),
        pytest.param(lambda i: i.new_output(), id="never written"),
        pytest.param(lambda i: torch_attention(CASE, i, keys=i.keys.roll(16, 0)), id="wrong page"),
    ],
)
def test_rejects(spoil):
    inputs = Inputs(CASE, CPU)
    with pytest.raises(CheckFailed, match="output"):
        compare(CASE, inputs, spoil(inputs))


@pytest.mark.parametrize("changes", [{"window": 9}, {"soft_cap": 2.0}])
def test_rejects_an_ignored_option(changes):
    inputs = Inputs(CASE, CPU)
    with pytest.raises(CheckFailed, match="is off by"):
        compare(dataclasses.replace(CASE, **changes), inputs, torch_attention(CASE, inputs))


def test_rejects_zeros_on_a_long_row():
    case = dataclasses.replace(CASE, query_lens=(1,), kv_lens=(65536,))
    inputs = Inputs(case, CPU)
    right = torch_attention(case, inputs)
    assert right.abs().max() < 0.05, "a fixed tolerance would accept zeros here"
    with pytest.raises(CheckFailed, match="is off by"):
        compare(case, inputs, torch.zeros_like(right))


def test_a_dominant_key_shows_a_page_dropped_from_a_long_row():
    case = dataclasses.replace(CASE, query_lens=(1,), kv_lens=(65536,), logits="page_edge")
    inputs = Inputs(case, CPU)
    with pytest.raises(CheckFailed, match="is off by"):
        compare(case, inputs, torch_attention(case, inputs, dropped=16))


def test_stressed_logits_are_what_their_names_say():
    def products(logits):
        inputs = Inputs(dataclasses.replace(CASE, logits=logits), CPU)
        return inputs.query[:5, 0].float() @ inputs.keys[:70, 0].float().T

    assert products("very_negative").max() < -5e4
    assert (products("huge").amax(1) / 8 > 89).all(), "exp must overflow in fp32"
    assert (products("page_edge").argmax(1) == 64).all()


def test_the_log_sum_exp_and_rows_that_see_no_key():
    case = dataclasses.replace(CASE, query_lens=(3,), kv_lens=(1,), query_heads=2)
    inputs = Inputs(case, CPU)
    output, sums = torch.zeros_like(inputs.query), torch.full((3, 2), -math.inf)
    output[2] = inputs.values[0]
    sums[2] = (inputs.query[2].float() * inputs.keys[0]).sum(-1) / 8 / math.log(2)
    assert compare(case, inputs, output, sums) < 0.01
    for wrong in (sums + 0.1, sums.clamp(min=-100), sums * math.nan):
        with pytest.raises(CheckFailed, match="log-sum-exp"):
            compare(case, inputs, output, wrong)
    with pytest.raises(CheckFailed, match="query 0"):
        compare(case, inputs, output[2].expand(3, -1, -1), sums)


def test_long_requests_are_sampled_with_both_ends():
    rows = reference.rows_to_check(131072)
    assert (rows[0], rows[-1]) == (0, 131071)
    assert len(rows) < 64


def test_inputs_are_seeded():
    assert torch.equal(Inputs(CASE, CPU).keys, Inputs(CASE, CPU).keys)


def test_context_rows_are_each_requests_own():
    inputs = Inputs(CASE, CPU)
    keys, _ = inputs.context_rows([65, 40, 33], CASE.kv_lens)
    assert torch.equal(keys, torch.cat([inputs.keys[65:70], inputs.keys[143:]]))


def test_pages_are_distinct_except_for_the_shared_prefix():
    table = PageTable(dataclasses.replace(CASE, page_order="shuffled", shared_prefix=33), 16)
    assert [len(pages) for pages in table.pages] == [5, 3, 21]
    assert len({tuple(pages[:2]) for pages in table.pages}) == 1
    assert len({page for pages in table.pages for page in pages}) == 2 + 3 + 1 + 19
    assert list(table.pages[2]) != sorted(table.pages[2])


def test_high_pages_lie_past_a_32_bit_offset():
    table = PageTable(dataclasses.replace(CASE, page_order="high"), 16)
    assert min(map(min, table.pages)) * 2 * 16 * CASE.kv_heads * CASE.head_size >= 2**31


def test_rms_norm_s_comparison_names_a_wrong_residual_and_a_wrong_shape():
    expected = torch.randn(3, 64)
    residual = expected.bfloat16()
    assert rms_norm.compare("residual", residual, expected) < 1
    with pytest.raises(CheckFailed, match=r"residual: its shape is \(192,\), not \(3, 64\)"):
        rms_norm.compare("residual", residual.flatten(), expected)
    residual[2] *= 1.1
    with pytest.raises(CheckFailed, match="residual: token 2"):
        rms_norm.compare("residual", residual, expected)
