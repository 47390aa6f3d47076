"""The attention cases give vLLM and FlashInfer the inputs that a server gives them."""

import pytest

from ci.maintain.plant_faults import FAULTS, PARTS
from tests.support.helpers import MIDDLE, MODELS, NEWEST, OLD

STEP = "test_step and native and d128 and 12x1"
GRAPH = "test_graph_decode and native and d128 and 12x1"
TRITON = "test_other_backend and triton and d128 and 12x1"
FLASH = "test_other_backend and flash_attn and kv161+40"
SMALL = "test_small_prefill and fa2 and d128"
# For each fault: the GPU class, cases that must catch it, and cases that lack the input.
CATCHES = {
    "padded rows are not cut off": ("b200", f"{STEP} and kv70+33+0", f"{STEP} and kv161+40"),
    "a graph's padding gets a page": ("b200", f"{GRAPH} and 145+0", f"{GRAPH} and kv257"),
    "drafts do not count as keys": (
        "b200",
        "test_drafts and native and kv40+300",
        f"{STEP} and kv161+40",
    ),
    "the decode kernel is told of one query a request": (
        "a100",
        "test_drafts and default and kv40+300",
        "test_step and d128 and 12x1 and (kv161+40 or kv17+64+145)",
    ),
    # A single row has no stride.
    "the cache write takes values to be contiguous": (
        "b200",
        f"{TRITON} and q20-kv20",
        f"{TRITON} and q1-kv1-",
    ),
    "queries are taken to be contiguous": (
        "b200",
        f"{TRITON} and q20-kv20",
        f"{TRITON} and q1-kv1-",
    ),
    "the sinks are dropped": (
        "b200",
        "test_sinks and triton and kv20+33",
        f"{TRITON} and q20-kv20",
    ),
    "FlashAttention gets no window": ("a100", f"{FLASH} and window127", f"{FLASH} and d128"),
    "a pair of views gives its keys twice": (
        "b200",
        "test_vllms_tensors and d128 and q33",
        f"{SMALL} and 12x1",
    ),
    "a place in a page has eight bits": (
        "b200",
        "test_large_pages and fa2 and q5-kv514",
        "test_large_pages and fa2 and q5-kv258",
    ),
}


@pytest.mark.parametrize("name", CATCHES)
def test_only_the_cases_with_the_input_catch_the_fault(run_suite, altered, name):
    gpu_class, seeing, blind = CATCHES[name]
    part, fault = next((p, each) for p in FAULTS for each in FAULTS[p] if each["name"] == name)
    variables = altered(PARTS[part][0], fault["file"], fault["old"], fault["new"])
    run = run_suite(NEWEST, "-m", gpu_class, "-k", f"({seeing}) or ({blind})", env=variables)
    words = seeing.split(" and ")
    found = {
        (all(word in test for word in words), result["outcome"], result["known_bug"])
        for test, result in run.results.items()
    }
    assert found == {(True, "failed", None), (False, "passed", None)}


def test_the_audit_sees_queries_divided_wrongly_with_no_kernel_run(run_suite, altered_vllm):
    line = "query_start_loc = common_attn_metadata.query_start_loc"
    variables = altered_vllm("v1/attention/backends/triton_attn.py", line, f"{line} + 1")
    chosen = ("-m", "b200", "-k", f"{TRITON} and q20-kv20", "--guard-emulate=0")
    (result,) = run_suite(NEWEST, *chosen, env=variables).results.values()
    assert result["finding"]["summary"].endswith("has 20 queries; the kernel is given 21")


WHAT_THE_KERNELS_GET = """
import pytest
from pytest_vllm_guard.datatypes.cases import AttentionCase

@pytest.mark.b200
def test_it(gpu, record_property):
    from pytest_vllm_guard.kernels.attention.vllm_step import build_step
    from pytest_vllm_guard.kernels.checks import prepare

    drafts = AttentionCase("vllm", "default", (4, 4), (40, 300), drafts=3)
    record_property("decodes", build_step(drafts, gpu).metadata.num_decodes)
    for name, fields in dict(
        usual={}, small_budget={"token_budget": 2048}, set_by_user={"workspace_mib": 2000}
    ).items():
        wide = AttentionCase(
            "paged_prefill", "fa2", (2,), (65536,), query_heads=64, like_vllm=True, **fields
        )
        call = prepare(wide, gpu)
        record_property(name, call.plans[0].schedule.scratch.workspace_bytes >> 20)
    record_property("packed", call.inputs.packs_cache)
    record_property("query_stride", call.inputs.query.stride(0))
"""


@pytest.mark.parametrize(
    ("stack", "decodes", "packed", "workspaces"),
    [
        (NEWEST, 2, True, (1024, 394, 2000)),
        (MIDDLE, 2, False, (394, 394, 2000)),
        (OLD, 0, False, (256, 256, 256)),
    ],
)
def test_each_release_chooses_its_own(run_suite, write, stack, decodes, packed, workspaces):
    run = run_suite(stack, suite=write(WHAT_THE_KERNELS_GET))
    (got,) = (result["properties"] for result in run.results.values())
    assert (got["decodes"], got["packed"]) == (decodes, packed)
    assert (got["usual"], got["small_budget"], got["set_by_user"]) == workspaces
    assert got["query_stride"] == (64 + 8 + 8) * 128


def test_a_deployments_fa2_cases_get_vllms_workspace(run_suite, altered_vllm):
    line = "buffer_size = max(buffer_size, est)"
    variables = altered_vllm("v1/attention/backends/flashinfer.py", line, "buffer_size = 1 << 12")
    option = f"--guard-deployment=vllm serve {MODELS / 'moe'} -tp 8"
    run = run_suite(NEWEST, option, "-k", "fa2-short_last_chunk", env=variables)
    (result,) = run.results.values()
    assert result["outcome"] == "failed"
    assert "batch_prefill_tmp_v" in result["detail"]


@pytest.mark.parametrize("stack", [OLD, MIDDLE])
def test_older_releases_take_drafts_and_padding(run_suite, stack):
    chosen = "native and d128 and (test_drafts or kv70+33+0 or 145+0)"
    run = run_suite(stack, "-m", "b200", "-k", chosen)
    assert list(run.outcomes.values()) == ["passed"] * 6
