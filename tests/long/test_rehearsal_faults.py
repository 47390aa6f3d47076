"""Faults planted in a copy of vLLM, across the stages of a rehearsal. Each must be named."""

import json
import os
import re
import subprocess

import pytest

from ci.maintain.suite_runs import python_of
from engine_tests.families import FAMILIES, SMALLEST, Family
from pytest_vllm_guard.datatypes.model_configs import HYBRID_GDN
from tests.support.helpers import NEWEST

# `check` comes first in the command, and sees none of these.
REHEARSE = """
import sys, msgspec
from pytest_vllm_guard.deployment.commands import from_text
from pytest_vllm_guard.hardware.profiles import PROFILES
from pytest_vllm_guard.engine.acts import Acts
acts = Acts(from_text(sys.argv[1]), PROFILES["h100"].simulated(), 0, len, timeout=45)
found = acts.rehearse("full")
sys.stdout.buffer.write(msgspec.json.encode(found.rehearsal))
"""
GRAPHS = Family(
    SMALLEST.config,
    "--attention-backend TRITON_ATTN -cc.mode=0 -cc.cudagraph_mode=FULL_DECODE_ONLY",
)
PIPELINE = Family(SMALLEST.config, f"{SMALLEST.flags} --pipeline-parallel-size 2")
# It has a group of states and a group of keys, whose blocks are of hundreds of tokens.
HYBRID = Family(
    HYBRID_GDN | {"num_hidden_layers": 2, "full_attention_interval": 2},
    f"{SMALLEST.flags} --enable-prefix-caching --gdn-prefill-backend triton --moe-backend triton",
)
ATTENTION = "v1/attention/backends/triton_attn.py"
IN_ATTENTION = "num_actual_tokens = attn_metadata.num_actual_tokens"
RUNNER, SCHEDULER = "v1/worker/gpu/model_runner.py", "v1/core/sched/scheduler.py"
IN_PROFILE = "def profile_run(self, randomize_inputs: bool = False) -> None:"
DIVIDES = "__import__('ctypes').CDLL(None).div"

FAULTS = {
    "an embedding that does not fit": (
        SMALLEST,
        "model_executor/layers/vocab_parallel_embedding.py",
        "sum(output_partition_sizes),",
        "sum(output_partition_sizes) << 14,",
        "load",
        r"OutOfMemoryError: CUDA out of memory.* \(at vllm/.*/vocab_parallel_embedding.py",
    ),
    "a branch that cannot be compiled": (
        FAMILIES["dense"],
        "model_executor/layers/activation.py",
        "return F.silu(x[..., :d]) * x[..., d:]",
        "return F.silu(x[..., :d]) * x[..., d:] if x.any() else x[..., d:]",
        "compile",
        "Data-dependent branching",
    ),
    "a division by zero in host code": (
        SMALLEST,
        RUNNER,
        IN_PROFILE,
        f"{IN_PROFILE}\n        {DIVIDES}(1, 0)",
        "profile",
        r"Crashed with SIGFPE.* \(at vllm/v1/worker/gpu/model_runner.py in profile_run\)",
    ),
    "a crash in the first pipeline stage alone": (
        PIPELINE,
        RUNNER,
        IN_PROFILE,
        f"{IN_PROFILE}\n        {DIVIDES}(1, int(self.is_last_pp_rank))",
        "profile",
        r"A descendant crashed with SIGFPE.* in profile_run\)",
    ),
    "a read from the GPU during a capture": (
        GRAPHS,
        ATTENTION,
        IN_ATTENTION,
        f"{IN_ATTENTION}; attn_metadata.seq_lens.max().item()",
        "graph capture",
        r"would refuse cudaStreamSynchronize while a graph is being captured \(at .*triton_attn",
    ),
    "a grid that is too tall": (
        GRAPHS,
        "v1/worker/gpu/block_table.py",
        "_compute_slot_mappings_kernel[(num_groups, num_reqs + 1)]",
        "_compute_slot_mappings_kernel[(num_groups, num_reqs + 65535)]",
        "warm-up",
        r"launch audit: the GPU would refuse a grid of 1x655\d\dx1 blocks",
    ),
    "blocks that are never freed": (
        SMALLEST,
        SCHEDULER,
        "assert request.is_finished()\n        self._free_request_blocks(request)",
        "assert request.is_finished()",
        "serve: a short request",
        "leak: 1 KV blocks are in use, and no request is",
    ),
    "a kernel that loses the tokens of a long prompt": (
        SMALLEST,
        "v1/worker/gpu/input_batch.py",
        "is_chunked_prefilling = seq_len < prefill_len",
        "is_chunked_prefilling = (seq_len < prefill_len) | (prefill_len > 1024)",
        "serve: a prompt of several chunks",
        r"progress: no token in \d+ steps, with 1 waiting|counters: ",
    ),
    "a hang at an abort": (
        SMALLEST,
        SCHEDULER,
        "def _free_blocks(self, request: Request):",
        "def _free_blocks(self, request: Request):\n"
        "        while request.status == RequestStatus.FINISHED_ABORTED: time.sleep(1)",
        "serve: an abort",
        r"Timeout: no sign of life for 45 s.* in _free_blocks\)",
    ),
    "a preemption that counts down": (
        SMALLEST,
        SCHEDULER,
        "request.num_preemptions += 1",
        "request.num_preemptions -= 1",
        "serve: a preemption",
        r"counters: num_preemptions of '\d+' is -1",
    ),
    "a hybrid model's hashes that cover no token": (
        HYBRID,
        "v1/core/kv_cache_utils.py",
        "request._all_token_ids, start_token_idx, end_token_idx",
        "request._all_token_ids, start_token_idx, start_token_idx",
        "serve: a prefix hit with a long tail",
        r"block hashes: block 0 of '\d+' has the hash of other tokens",
    ),
    "a hybrid model's worker that forgets a prefix hit": (
        HYBRID,
        RUNNER,
        "num_computed_tokens=new_req_data.num_computed_tokens,",
        "num_computed_tokens=0,",
        "serve: a prefix hit with a long tail",
        r"agreement: the worker's row for '\d+' has positions 0 to ",
    ),
    "a hybrid model's groups that share one table": (
        HYBRID,
        "v1/worker/gpu/block_table.py",
        "block_ids = new_block_ids[i]",
        "block_ids = new_block_ids[0]",
        "serve: a short request",
        "agreement: the worker's row for '0' has blocks ",
    ),
    "an answer that stops short of the longest context": (
        SMALLEST,
        "v1/core/sched/utils.py",
        "request.num_tokens >= max_model_len",
        "request.num_tokens >= max_model_len - 1",
        "serve: a prompt of several chunks",
        "tokens: a request for 2 tokens ended with 1",
    ),
}


def rehearsed(command, variables):
    done = subprocess.run(
        [python_of(NEWEST), "-c", REHEARSE, command],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        timeout=1500,
        check=True,
    )
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_with_its_stage(name, altered_vllm, tmp_path):
    family, file, old, new, stage, words = FAULTS[name]
    found = rehearsed(family.command(tmp_path), altered_vllm(file, old, new))
    assert found["gaps"] == []
    failure = found["failure"]
    text = "{summary} (at {where})".format(**failure["finding"])
    assert (failure["stage"], bool(re.search(words, text))) == (stage, True), text


def test_a_call_that_is_not_modelled_is_a_gap_even_if_vllm_ignores_it(altered_vllm, tmp_path):
    call = f"{IN_PROFILE}\n        __import__('ctypes').CDLL(None).cuGraphCreate(0, 0)"
    found = rehearsed(SMALLEST.command(tmp_path), altered_vllm(RUNNER, IN_PROFILE, call))
    assert found["gaps"] == ["the simulated GPU does not model cuGraphCreate"]
    assert (found["finished"], found["failure"]) == (True, None)


@pytest.mark.parametrize("family", [GRAPHS, PIPELINE, HYBRID], ids=["graphs", "pipeline", "hybrid"])
def test_without_a_fault_they_pass(family, tmp_path):
    found = rehearsed(family.command(tmp_path), {})
    assert (found["finished"], found["failure"], found["gaps"]) == (True, None, [])
    assert found["ranks"] == ([0, 1] if family is PIPELINE else [0])
    assert not [each for each in found["left_out"] if each.startswith(("No request", "The engine"))]
