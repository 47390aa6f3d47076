"""Each test is the smallest trigger of one known bug."""

import pytest

from pytest_vllm_guard.kernels.mla import MlaCase
from pytest_vllm_guard.kernels.rms_norm import RmsNormCase
from pytest_vllm_guard.kernels.sampling import SamplingCase

from . import SUITE_MARKS
from .geometry import usual_module
from .sweeps import make
from .vllm_sweeps import backends, shared_prefix_batch

pytestmark = SUITE_MARKS


def eight_requests_sharing_256_tokens(gpu, tier):
    batch = shared_prefix_batch(requests=8, prefix=256, queries=64)
    return [
        make("vllm", backends(gpu)[0], batch, heads, shared=True, **usual_module(gpu))
        for heads in ((12, 1), (16, 8))
    ]


@pytest.mark.known_bug("vllm_27194")
@pytest.mark.guard_cases(cases=eight_requests_sharing_256_tokens)
def test_vllm_27194_flashinfer_1888_cascade_on_an_hnd_cache(case, check_attention):
    """With 12/1 heads it dies of SIGFPE. With 16/8 it silently launches with 16 KV heads."""
    check_attention(case)


def one_query_with_32_kv_heads(gpu, tier):
    return [
        make("single_decode", "cuda-core", ((1,), (257,)), (32, 32), dtype="fp16", layout="NHD")
    ]


@pytest.mark.known_bug("flashinfer_1027")
@pytest.mark.guard_cases(cases=one_query_with_32_kv_heads)
def test_flashinfer_1027_single_decode_on_a_small_gpu(case, check_attention):
    """From 257 keys the work is split, and on 28 multiprocessors it is split into zero chunks."""
    check_attention(case)


def graph_plan_without_split(gpu, tier):
    options = {"cuda_graph": True, "split_kv": False, **usual_module(gpu)}
    return [make("paged_prefill", "fa2", ((1, 1), (300, 300)), (32, 8), **options)]


@pytest.mark.known_bug("flashinfer_4002")
@pytest.mark.guard_cases(cases=graph_plan_without_split)
def test_flashinfer_4002_graph_plan_without_split_kv(case, check_attention):
    """The padding blocks read whatever an earlier plan left in the workspace."""
    check_attention(case)


def long_context_in_the_recommended_workspace(gpu, tier):
    options = {"workspace_mib": 128, **usual_module(gpu)}
    return [make("paged_prefill", "fa2", ((17,), (65536,)), (64, 8), **options)]


@pytest.mark.known_bug("vllm_40023")
@pytest.mark.guard_cases(cases=long_context_in_the_recommended_workspace)
def test_vllm_40023_workspace_overflow(case, check_attention):
    """17 queries overflow the 128 MiB that FlashInfer's documentation recommends."""
    check_attention(case)


def prefill_of_300k_tokens_with_128_heads(gpu, tier):
    return [make("paged_prefill", "fa3", ((299_521,), (299_521,)), (128, 8))]


@pytest.mark.hopper
@pytest.mark.known_bug("flashinfer_fa3_int_workspace")
@pytest.mark.guard_cases(cases=prefill_of_300k_tokens_with_128_heads)
def test_flashinfer_fa3_int_workspace(case, check_attention):
    """The plan lists every tile of every head, in a buffer of 8 MiB."""
    check_attention(case)


def ragged_keys_by_head(gpu, tier):
    return [make("ragged_prefill", "fa3", ((33,), (33,)), (32, 8), layout="HND")]


@pytest.mark.hopper
@pytest.mark.known_bug("flashinfer_fa3_ragged_hnd")
@pytest.mark.guard_cases(cases=ragged_keys_by_head)
def test_flashinfer_fa3_ragged_hnd(case, check_attention):
    """FA3 mistakes the 33 keys for KV heads. 32 // 33 gives a group size of 0, and so SIGFPE."""
    check_attention(case)


def cascade_with_72_heads(gpu, tier):
    batch = shared_prefix_batch(requests=2, prefix=16, queries=1)
    return [make("cascade", "auto", batch, (72, 72), shared=True, **usual_module(gpu))]


@pytest.mark.known_bug("flashinfer_merge_state_block")
@pytest.mark.guard_cases(cases=cascade_with_72_heads)
def test_flashinfer_merge_state_block(case, check_attention):
    """The merge uses 16 threads for each head, so more than 64 heads do not fit in a block."""
    check_attention(case)


def fp8_cache_without_trtllm(gpu, tier):
    batches = (((1,), (257,)), ((17,), (257,)))
    options = {"dtype": "fp8", "head_size": 256, "page_size": 32}
    return [make("vllm", "native", batch, (32, 8), **options) for batch in batches]


@pytest.mark.blackwell
@pytest.mark.known_bug("vllm_fp8_query_without_trtllm")
@pytest.mark.guard_cases(cases=fp8_cache_without_trtllm)
def test_vllm_fp8_query_without_trtllm(case, check_attention):
    """This is --kv-cache-dtype fp8 with --attention-config.use_trtllm_attention=0."""
    check_attention(case)


def every_logit_below_minus_50_000(gpu, tier):
    options = {"logits": "very_negative", **usual_module(gpu)}
    return [make("paged_prefill", "fa2", ((1,), (64,)), (16, 1), **options)]


@pytest.mark.known_bug("flashinfer_4267")
@pytest.mark.guard_cases(cases=every_logit_below_minus_50_000)
def test_flashinfer_4267_very_negative_logits(case, check_attention):
    """The kernel uses -5e4 for minus infinity, so every key counts as masked."""
    check_attention(case)


def fp8_window_past_one_tile(gpu, tier):
    options = {"dtype": "fp8", "page_size": 32, "window": 511, "layout": "NHD"}
    return [make("paged_prefill", "fa3", ((257,), (257,)), (8, 1), **options)]


@pytest.mark.hopper
@pytest.mark.known_bug("flashinfer_3578")
@pytest.mark.guard_cases(cases=fp8_window_past_one_tile)
def test_flashinfer_3578_fp8_sliding_window(case, check_attention):
    """The consumer stops early, and the producer waits for ever for a buffer."""
    check_attention(case)


def four_queries_a_request(gpu, tier):
    return [make("batch_decode", "fa2", ((4, 4), (40, 100)), (32, 8), **usual_module(gpu))]


@pytest.mark.known_bug("flashinfer_3871")
@pytest.mark.guard_cases(cases=four_queries_a_request)
def test_flashinfer_3871_decode_with_drafts(case, check_attention):
    """The plan has one row for each request, however many queries run() is given."""
    check_attention(case)


def more_queries_than_keys(gpu, tier):
    return [make("paged_prefill", "fa2", ((2,), (1,)), (32, 8), **usual_module(gpu))]


@pytest.mark.known_bug("flashinfer_4452")
@pytest.mark.guard_cases(cases=more_queries_than_keys)
def test_flashinfer_4452_a_row_with_no_key(case, check_attention):
    """The row's finite log-sum-exp would give it weight in a merge with very negative logits."""
    check_attention(case)


def ragged_fp8_with_large_heads(gpu, tier):
    options = {"dtype": "fp8", "head_size": 512, "layout": "NHD"}
    return [make("ragged_prefill", "fa2", ((40,), (40,)), (4, 4), **options)]


@pytest.mark.rtx5090
@pytest.mark.guard_cases(cases=ragged_fp8_with_large_heads)
def test_flashinfer_3863_head_size_512_in_fp8(case, check_attention):
    """In a nightly build, the plan picked a tile whose merge buffer does not fit 99 KiB."""
    check_attention(case)


def five_queries_with_large_heads(gpu, tier):
    batch = ((5,), (1024,))
    return [make("batch_decode", "trtllm-gen", batch, (32, 4), head_size=512, page_size=64)]


@pytest.mark.b200
@pytest.mark.known_bug("flashinfer_3343")
@pytest.mark.guard_cases(cases=five_queries_with_large_heads)
def test_flashinfer_3343_head_size_512_with_drafts(case, check_attention):
    """From 33 rows a KV head, the launcher picks a kernel that was never built."""
    check_attention(case)


def more_rows_to_merge_than_blocks(gpu, tier):
    return [make("paged_prefill", "fa2", ((64,) * 7, (320,) * 7), (12, 1), **usual_module(gpu))]


@pytest.mark.b200
@pytest.mark.known_bug("flashinfer_merge_race")
@pytest.mark.guard_cases(cases=more_rows_to_merge_than_blocks)
def test_flashinfer_merge_race(case, check_attention):
    """A warp starts on the next row while others still read the last one's shared memory."""
    check_attention(case)


def more_tiles_than_a_warp_has_lanes(gpu, tier):
    """Its kernel takes a minute to compile."""
    case = make("ragged_prefill", "cutlass", ((1,) * 10, (5,) * 10), (4, 2), layout="NHD")
    return [case] if tier == "full" else []


@pytest.mark.b200
@pytest.mark.known_bug("flashinfer_cutlass_plan_race")
@pytest.mark.guard_cases(cases=more_tiles_than_a_warp_has_lanes)
def test_flashinfer_cutlass_plan_race(case, check_attention):
    """The first warp offers its next block before the others have read which one had the last."""
    check_attention(case)


def one_tile_of_latent_keys(gpu, tier):
    """Its kernel takes a minute to compile."""
    return [MlaCase("cutlass", (1,), (128,), heads=128)] if tier == "full" else []


@pytest.mark.b200
@pytest.mark.known_bug("flashinfer_cutlass_mla_race")
@pytest.mark.guard_cases(cases=one_tile_of_latent_keys)
def test_flashinfer_cutlass_mla_race(case, check_kernel):
    """The loading warps wait for one group of copies too few, and hand that stage on."""
    check_kernel(case)


def triton_on_an_fp8_cache(gpu, tier):
    return [make("vllm", "triton", ((5,), (40,)), (4, 2), dtype="fp8", head_size=64)]


@pytest.mark.known_bug("vllm_42080")
@pytest.mark.guard_cases(cases=triton_on_an_fp8_cache)
def test_vllm_42080_the_scales_of_an_fp8_cache(case, check_attention):
    """Keys and values stay in fp8 for the tensor cores, and nothing scales them back."""
    check_attention(case)


def an_empty_request_before_a_long_one(gpu, tier):
    options = {"cuda_graph": True, "page_size": 1, **usual_module(gpu)}
    return [make("batch_decode", "cuda-core", ((1, 1), (0, 16384)), (32, 32), **options)]


@pytest.mark.known_bug("flashinfer_decode_graph_padding")
@pytest.mark.guard_cases(cases=an_empty_request_before_a_long_one)
def test_flashinfer_decode_graph_padding(case, check_attention):
    """The long request is split over every block, but the empty one takes a block too."""
    check_attention(case)


def a_decode_from_page_262144(gpu, tier):
    return [MlaCase("fa2", (1,), (40,), 32, page_order="high", dtype=usual_module(gpu)["dtype"])]


@pytest.mark.known_bug("flashinfer_3130")
@pytest.mark.guard_cases(cases=a_decode_from_page_262144)
def test_flashinfer_3130_mla_on_high_pages(case, check_kernel):
    """A page's offset wraps at 2^32 elements, so the kernel reads one of the first pages."""
    check_kernel(case)


def six_tokens_that_a_grammar_allows(gpu, tier):
    return [SamplingCase("mask", 8, 9001, 20, 0.95, "constrained")]


@pytest.mark.known_bug("vllm_top_p_race")
@pytest.mark.guard_cases(cases=six_tokens_that_a_grammar_allows)
def test_vllm_top_p_race(case, check_kernel):
    """No barrier follows the stores. On a GPU, it shows only if the last warp falls behind."""
    check_kernel(case)


def drafts_on_the_second_runner(gpu, tier):
    return [SamplingCase("rejection", 16, 9001, drafts=2, greedy=True, runner="v2")]


@pytest.mark.known_bug("vllm_resample_race")
@pytest.mark.guard_cases(cases=drafts_on_the_second_runner)
def test_vllm_resample_race(case, check_kernel):
    """A late warp takes the new count for the place of the last token, which is then too high."""
    check_kernel(case)


def soft_cap_on_the_default_backend(gpu, tier):
    options = {"dtype": "fp16", "head_size": 64, "page_size": 32, "window": 127, "soft_cap": 30.0}
    return [make("vllm", "default", ((1,), (300,)), (7, 1), **options)]


@pytest.mark.blackwell
@pytest.mark.known_bug("vllm_trtllm_soft_cap")
@pytest.mark.guard_cases(cases=soft_cap_on_the_default_backend)
def test_vllm_trtllm_soft_cap(case, check_attention):
    """trtllm-gen takes no soft cap, and vLLM picks it all the same."""
    check_attention(case)


def a_prefill_with_context(gpu, tier):
    return [MlaCase("TRITON_MLA", (5,), (18,), 16)]


@pytest.mark.blackwell
@pytest.mark.known_bug("vllm_52796")
@pytest.mark.guard_cases(cases=a_prefill_with_context)
def test_vllm_52796_log_sums_in_base_two(case, check_kernel):
    """The context and the new tokens get the wrong shares of the output."""
    check_kernel(case)


def one_decode_on_flash_attention(gpu, tier):
    return [make("vllm", "flash_attn", ((1,), (17,)), (12, 1))]


@pytest.mark.blackwell
@pytest.mark.known_bug("vllm_fa4_unpinned_dsl")
@pytest.mark.guard_cases(cases=one_decode_on_flash_attention)
def test_vllm_fa4_unpinned_dsl(case, check_attention):
    """Later releases of the CuTe DSL have dropped a name that FlashAttention 4 used."""
    check_attention(case)


def twice_the_heads_of_its_model(gpu, tier):
    return [make("vllm", "flash_attn", ((33, 1), (161, 40)), (8, 2), model_heads=4)]


@pytest.mark.hopper
@pytest.mark.known_bug("vllm_fa3_model_heads")
@pytest.mark.guard_cases(cases=twice_the_heads_of_its_model)
def test_vllm_fa3_model_heads(case, check_attention):
    """The builder asks the model's configuration, so it schedules too few rows."""
    check_attention(case)


def fewer_columns_than_threads(gpu, tier):
    return [RmsNormCase("beam", 8, 256, usual_module(gpu)["dtype"], residual=True)]


@pytest.mark.known_bug("vllm_conv_residual_race")
@pytest.mark.guard_cases(cases=fewer_columns_than_threads)
def test_vllm_conv_residual_race(case, check_kernel):
    """Two warps load each residual, and one of them updates it with no barrier between."""
    check_kernel(case)
