"""The contracts of trtllm-gen refuse what would be a fault. Upstream proves their numbers."""

import math

import pytest
import torch

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.simulator.contracts import every_contract, microscaling, trtllm_routing

CONTRACTS = {each.name.removeprefix("trtllm-gen's "): each for each in every_contract()}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def decode(**changes):
    """Calls the launcher and then the work. The second sequence's last page is never needed."""
    generator = torch.Generator().manual_seed(0)
    keys, values = torch.randn(2, 6, 2, 4, 8, generator=generator)
    arguments = {
        "out": torch.zeros(2, 4, 8),
        "query": torch.randn(2, 4, 8, generator=generator),
        "key_cache": keys,
        "value_cache": values,
        "workspace_buffer": torch.zeros(64, dtype=torch.uint8),
        "block_tables": ints([4, 2], [1, -1]),
        "seq_lens": ints(7, 2),
        "max_kv_len": 7,
        "bmm1_scale": 0.5,
        "bmm2_scale": 1.0,
        "window_left": -1,
        "attention_sinks": None,
        "batch_size": 2,
        "max_q_len": 1,
    } | changes
    CONTRACTS["decode"].launcher(lambda: None, **arguments, workspace_size=1 << 13)
    CONTRACTS["decode"].work(None, **arguments)
    return arguments["out"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"max_kv_len": 6}, "has 7 keys, and the launch was made for 6"),
        ({"seq_lens": torch.tensor([7, 2])}, "read seq_lens as int32"),
        ({"seq_lens": ints(7)}, "2 elements of seq_lens, which has 1"),
        ({"seq_lens": ints(7, 5)}, "page -1 of a cache of 6"),
        ({"block_tables": ints([4, 2, -1], [1, 0, 0])[:, :2]}, "page -1 of a cache of 6"),
        ({"attention_sinks": torch.zeros(4).bfloat16()}, "attention_sinks that are not fp32"),
        ({"workspace_buffer": torch.ones(64, dtype=torch.uint8)}, "do not start at zero"),
        ({"query": torch.zeros(2, 3, 8)}, "3 heads cannot share 2"),
        ({"query": torch.zeros(2, 4, 9)[..., 1:]}, "rows of query are not aligned"),
        ({"lse": torch.zeros(2, 4)}, "statistics need 16384 bytes"),
        ({"cum_seq_lens_q": ints(0, 2, 2)}, "2 queries, and the launch was made for at most 1"),
    ],
)
def test_a_fault_of_a_decodes_caller_is_reported(changes, words):
    with pytest.raises(CheckFailed, match=words):
        decode(**changes)


def test_a_scale_on_the_gpu_is_for_powers_of_two():
    in_base_two = torch.tensor([0.5 * math.log2(math.e)])
    torch.testing.assert_close(decode(bmm1_scale=in_base_two), decode())


def test_an_output_in_fp8_saturates():
    out = decode(out=torch.zeros(2, 4, 16).to(torch.float8_e4m3fn), bmm2_scale=1e9, **heads_of(16))
    assert set(out.float().abs().flatten().tolist()) == {448}


def heads_of(size):
    keys, values = torch.randn(2, 6, 2, 4, size)
    return {"query": torch.randn(2, 4, size), "key_cache": keys, "value_cache": values}


def test_a_scale_has_its_documented_place_in_a_tile():
    stored = torch.zeros(256 * 8, dtype=torch.uint8)
    row, column = 128 + 70, 5
    stored[1024 + 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = 1
    assert microscaling.untiled(stored, "", 1, 200, 6).nonzero().tolist() == [[0, row, column]]


def test_nvfp4_rounds_a_tie_to_the_even_number():
    exact = torch.tensor([6, 5, 3.5, 2.5, 1.75, 1.25, 0.75, 0.25]).repeat(2)
    assert microscaling.rounded_to_nvfp4(-exact)[:8].tolist() == [-6, -4, -4, -2, -2, -1, -1, 0]


def test_a_packed_route_has_its_share_in_the_low_half():
    share = torch.tensor([-0.75]).bfloat16().view(torch.int16).int() & 0xFFFF
    experts, shares = trtllm_routing.given_routes((5 << 16 | share)[None], 1, 1)
    assert (experts.item(), shares.item()) == (5, -0.75)
