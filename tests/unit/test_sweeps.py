"""The sweeps contain what the manual says they do."""

import functools

import pytest

from kernel_tests import sweeps, vllm_sweeps
from kernel_tests.pairwise import cover_pairs
from pytest_vllm_guard.datatypes.cases import AttentionCase
from pytest_vllm_guard.hardware.profiles import PROFILES

SWEEPS = (
    *(sweeps.lengths, sweeps.edges, sweeps.paged_prefill, sweeps.ragged_prefill, sweeps.cascade),
    *(sweeps.batch_decode, sweeps.single_decode),
    *(vllm_sweeps.steps, vllm_sweeps.graph_decodes, vllm_sweeps.shared_prefixes),
)


@functools.cache
def cases_of(gpu_class, tier):
    return [case for sweep in SWEEPS for case in sweep(PROFILES[gpu_class].simulated(), tier)]


def test_an_id_reads_as_its_case():
    case = AttentionCase("paged_prefill", "fa2", (17,), (65536,), query_heads=12, kv_heads=1)
    assert case.id == "fa2-q17-kv65536-page16-d128-12x1-bf16"
    assert case in cases_of("b200", "quick")


@pytest.mark.parametrize("gpu_class", PROFILES)
def test_the_quick_tier_is_wide_on_few_modules(gpu_class):
    cases = [c for c in cases_of(gpu_class, "quick") if c.backend == "fa2"]
    assert len(cases) >= 1000
    assert len({(c.dtype, c.head_size, c.window, c.soft_cap) for c in cases}) == 3
    assert {c.page_size for c in cases} == {1, 16, 32, 64, 128, 256}
    assert {c.head_size for c in cases} == {64, 128, 256}
    assert max(max(c.kv_lens) for c in cases) == 131072
    assert any(0 in c.query_lens for c in cases)


@pytest.mark.parametrize(
    ("gpu_class", "backends"),
    [("b200", {"fa2", "trtllm-gen"}), ("h100", {"fa2", "fa3"}), ("rtx5090", {"fa2"})],
)
def test_each_class_gets_the_backends_it_uses(gpu_class, backends):
    assert {c.backend for c in cases_of(gpu_class, "quick") if c.api == "paged_prefill"} == backends


def test_the_quick_tier_has_a_servers_inputs():
    gpu = PROFILES["b200"].simulated()
    assert {c.page_size for c in sweeps.large_pages(gpu, "quick")} == {128, 256, 512, 1024}
    for sweep in (vllm_sweeps.steps, vllm_sweeps.graph_decodes, vllm_sweeps.drafts):
        assert {c.backend for c in sweep(gpu, "quick") if 0 in c.kv_lens} >= {"native", "default"}


@pytest.mark.parametrize(
    ("api", "backend", "fields"),
    [
        ("paged_prefill", "fa3", {"like_vllm": True}),
        ("paged_prefill", "fa2", {"drafts": 1}),
        ("paged_prefill", "fa2", {"token_budget": 64}),
        ("vllm", "native", {"drafts": -1}),
        ("vllm", "native", {"token_budget": 3}),
        ("vllm", "native", {"kv_lens": (0,)}),
    ],
)
def test_a_setting_of_vllms_that_cannot_apply_is_refused(api, backend, fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        AttentionCase(api, backend, **{"query_lens": (4,), "kv_lens": (8,), **fields})


def test_single_decode_has_one_query():
    with pytest.raises(ValueError, match="query_lens must be"):
        AttentionCase("single_decode", "fa2", (1, 1), (8, 8))


def test_pairs_that_are_not_allowed_are_left_out():
    rows = list(cover_pairs({name: range(3) for name in "abcd"}, lambda row: row["a"] != row["b"]))
    assert len({(row["a"], row["b"]) for row in rows}) == 6
    assert len({(row["c"], row["d"]) for row in rows}) == 9
    assert len(rows) < 20


@pytest.mark.parametrize(
    "fields",
    [{"kv_lens": (1, 2)}, {"page_size": 0}, {"kv_heads": 5}, {"shared_prefix": 9}, {"api": "mla"}],
)
def test_an_impossible_case_is_refused(fields):
    valid = {"api": "cascade", "backend": "auto", "query_lens": (1,), "kv_lens": (8,)}
    with pytest.raises(ValueError, match=next(iter(fields))):
        AttentionCase(**{**valid, **fields})
