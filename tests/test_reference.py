"""The reference and the inputs, on CPU tensors. On hardware they decide every result."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from pytest_vllm_guard.adapters.inputs import Inputs, PageTable
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.oracles import reference

CPU = SimpleNamespace(device="cpu", runs_kernels=True, target=PROFILES["b200"].simulated())
CASE = AttentionCase(
    "paged_prefill", "fa2", (5, 0, 300), (70, 40, 333), head_size=64, query_heads=4, kv_heads=2
)


def torch_attention(case, inputs, mask_shift=0, keys=None):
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
        by_head = [tensor.float().transpose(0, 1) for tensor in (query, key, value)]
        output = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs).to(inputs.output_dtype)


def compare(case, inputs, output):
    allowed = reference.tolerance(inputs.output_dtype, multiplies_in_fp8=False)
    return reference.compare(case, inputs.query, inputs.keys, inputs.values, output, allowed)


@pytest.mark.parametrize(
    "changes", [{}, {"dtype": "fp16"}, {"dtype": "fp8"}, {"window": 9}, {"shared_prefix": 33}]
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
