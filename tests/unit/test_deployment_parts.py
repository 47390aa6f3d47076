"""A deployment's sweep keeps to its limits, and says what it leaves out."""

from dataclasses import replace

from kernel_tests import deployment_parts
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.judgements import Deployment, Drafting, Sampling
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.kernels.moe.description import ExpertLayer

GPU = PROFILES["b200"].simulated()
LAYER = ExpertLayer("Fp8MoEMethod", 160, 8, 6144, 2560, ranks=8)
SERVED = Deployment(
    "vllm serve",
    settings={
        "dtype": "bfloat16",
        "max_num_seqs": 512,
        "max_num_batched_tokens": 600,
        "speculative_tokens": 2,
        "data_parallel_size": 2,
    },
    sampling=Sampling(151936, "v1"),
    experts=[LAYER],
)


def unchecked(cases):
    return {name: str(case) for name, case in cases.items() if isinstance(case, NotChecked)}


def test_the_sampler_has_its_runner_and_as_many_requests_as_a_step():
    cases = deployment_parts.sampler(GPU, "quick", SERVED)
    assert {case.runner for case in cases.values()} == {"v1"}
    assert (cases["most_requests"].requests, cases["drafts-most_requests"].requests) == (512, 200)
    assert (cases["drafts-greedy"].vocabulary, cases["drafts-greedy"].drafts) == (151936, 2)


def test_experts_keep_their_counts_at_both_widths():
    cases = deployment_parts.experts(GPU, "quick", SERVED)
    assert {(case.experts, case.top_k, case.ranks) for case in cases.values()} == {(160, 8, 8)}
    assert {case.hidden_size for case in cases.values()} == {512, 6144}
    assert cases["routed-fullest_step"].tokens == 1200


def test_what_cannot_be_swept_is_not_checked_with_its_reason():
    odd = replace(
        SERVED,
        sampling=Sampling(1000, "v2", "a watermark"),
        experts=[replace(LAYER, exchanges_tokens=True), replace(LAYER, gap="the activation relu2")],
        drafting=Drafting(gap="KeyError: 'layers'"),
    )
    sweeps = (deployment_parts.sampler, deployment_parts.experts, deployment_parts.drafter)
    found = {k: why for sweep in sweeps for k, why in unchecked(sweep(GPU, "quick", odd)).items()}
    assert list(found) == ["unusual", "routed-exchange", "routed1-layer", "unresolved"]
    assert "a watermark" in found["unusual"]
    assert "relu2" in found["routed1-layer"]
    assert "KeyError" in found["unresolved"]


def test_a_drafter_has_only_the_layers_that_the_target_lacks():
    own = [replace(LAYER, prefix="mtp.layers.0.mlp.experts"), replace(LAYER, backend="Plain")]
    cases = deployment_parts.drafter(GPU, "quick", replace(SERVED, drafting=Drafting(experts=own)))
    assert {case.layer.backend for case in cases.values()} == {"Plain"}
