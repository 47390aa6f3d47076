"""What `check` advises: successors, absent packages, and what its estimate can know."""

import pytest

from pytest_vllm_guard.engine.judgements import GIB
from pytest_vllm_guard.engine.start import packages, successors
from pytest_vllm_guard.engine.start.memory import Share, judge_memory
from pytest_vllm_guard.report.deployment_text import memory_rows

SETTINGS = {
    **dict.fromkeys(["max_num_batched_tokens", "hidden_size", "max_num_seqs", "gpus"], 1),
    **dict.fromkeys(["fixed_kv_bytes", "offloaded_gib", "fits_its_length"], 0),
    **{"vocabulary": 1, "gpu_memory_utilization": 0.9, "max_model_len": 4, "model_limit": 4},
}
VALID = [
    "--enable-log-requests",
    "--no-enable-log-requests",
    "--disable-log-stats",
    "--max-model-len",
    "--attention-backend",
    "--moe-backend",
    "--cpu-offload-gb",
    "--structured-outputs-config.backend",
    "VLLM_USE_V2_MODEL_RUNNER",
    "VLLM_USE_FLASHINFER_SAMPLER",
]


@pytest.mark.parametrize(
    ("name", "successor"),
    [
        ("--disable-log-requests", "--no-enable-log-requests"),
        ("--max-model-length", "--max-model-len"),
        ("--max-modle-len", "--max-model-len"),
        ("VLLM_ATTENTION_BACKEND", "--attention-backend"),
        ("--guided-decoding-backend", "--structured-outputs-config.backend"),
        ("VLLM_USE_FLASHINFER_MOE_FP8", "--moe-backend"),
        ("--enable-log-stats", None),
        ("--swap-space", None),
        ("--rope-scaling", None),  # this release lacks the successor too
        ("VLLM_USE_V1", None),
        ("VLLM_USE_V3_MODEL_RUNNER", None),
    ],
)
def test_only_a_successor_is_suggested(name, successor):
    advice = successors.advice(name, VALID)
    assert successor in advice.split() if successor else advice is None


def test_a_value_with_another_number_is_no_correction():
    assert successors.nearest_value("qwen_3", ["qwen3", "qwen2"]).endswith(" qwen3")
    assert successors.nearest_value("qwen4", ["qwen3", "qwen2"]) is None


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (ModuleNotFoundError("no", name="no_such_package.part"), "no_such_package"),
        (ModuleNotFoundError("no", name="pytest.no_such_part"), None),
        (
            AssertionError("DeepEP kernels not found. See the page to install DeepEP kernels"),
            "a pack",
        ),
        (ImportError("Please upgrade it with pip install -U x"), None),
        (ValueError("64 heads do not divide"), None),
    ],
)
def test_only_an_absent_package_excuses_an_error(error, named):
    found = packages.asked_for(error)
    assert named in found if named else found is None


@pytest.mark.parametrize(
    ("unknowns", "outcome", "left"),
    [([], "passed", "11.0 GiB"), (["padding"], "not_checked", "not known")],
)
def test_an_estimate_that_cannot_know_promises_no_cache(unknowns, outcome, left):
    share = Share(60 * GIB, lambda length: length * GIB)
    estimate, verdict = judge_memory(80 * GIB, [share], SETTINGS, unknowns)
    assert (verdict.outcome, dict(memory_rows(estimate))["left for the KV cache"]) == (
        outcome,
        left,
    )
    assert ("rehearse" in verdict.text) == bool(unknowns)


@pytest.mark.parametrize(
    ("weights", "outcome"), [(65, "passed"), (67, "not_checked"), (69, "failed")]
)
def test_a_model_that_fits_only_with_no_overhead_does_not_pass(weights, outcome):
    shares = [Share(size * GIB, lambda length: length * GIB) for size in (1, weights)]
    assert judge_memory(80 * GIB, shares, SETTINGS)[1].outcome == outcome
