"""FlashInfer's attention in a rehearsal: its audits, and the B200 crash."""

import json
import shlex

import pytest

from engine_tests.families import Family
from pytest_vllm_guard.datatypes.model_configs import model
from tests.support.helpers import NEWEST, OLD

BACKEND = "v1/attention/backends/flashinfer.py"
# A graph holds each decode step, so most are padded and none is launched.
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4, 16]}
DENSE = Family(
    model("LlamaForCausalLM", "llama"),
    f"--attention-backend FLASHINFER --compilation-config '{json.dumps(GRAPHS)}'",
)


@pytest.fixture
def rehearse(vllm_guard, tmp_path):
    def run(family, gpu="a100", stack=NEWEST, **options):
        record, words = tmp_path / "rehearsal.json", shlex.split(family.command(tmp_path))
        arguments = (f"--gpu={gpu}", f"--json={record}", "--", *words)
        done = vllm_guard("rehearse", "--only=full", *arguments, stack=stack, **options)
        done.record = json.loads(record.read_text())
        done.rehearsal = done.record["deployments"][gpu]["rehearsal"]
        return done

    return run


@pytest.mark.parametrize("stages", [1, 2])
def test_a_deployment_passes_both_audits(rehearse, stages):
    run = rehearse(Family(DENSE.config, f"{DENSE.flags} -pp {stages}"))
    assert run.status == 0, run.output
    assert {"plan", "launches"} <= set(run.rehearsal["checks"])


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (
            "(seq_lens_np + (page_size - 1)) // page_size",
            "np.maximum(seq_lens_np + (page_size - 1), page_size) // page_size",
            "plan audit: the kernel is given the wrong pages for request 1",
        ),
        (
            "kv_cache_for_fi = kv_cache_tuple",
            "kv_cache_for_fi = tuple(each[:, :, :1] for each in kv_cache_tuple)",
            "launch audit: launched with 1 KV heads, planned 2",
        ),
    ],
    ids=["a graph's padding gets a page", "a KV head is lost"],
)
def test_a_planted_fault_fails_its_stage(rehearse, altered_vllm, old, new, complaint):
    run = rehearse(DENSE, env=altered_vllm(BACKEND, old, new))
    assert run.status == 1, run.output
    failure = run.rehearsal["failure"]
    assert failure["stage"] == "serve: a short request"
    assert failure["finding"]["summary"] == complaint


def test_the_workload_meets_the_b200_crash(rehearse):
    heads = {"num_attention_heads": 12, "num_key_value_heads": 1, "hidden_size": 1536}
    run = rehearse(Family(DENSE.config | heads, "--enforce-eager"), "b200", OLD)
    assert run.status == 1, run.output
    (failed,) = (each for each in run.record["results"] if each["outcome"] == "failed")
    assert (failed["known_bug"], failed["finding"]["kind"]) == ("vllm_27194", "crash")
    assert run.rehearsal["failure"]["stage"] == "serve: a shared prefix"
