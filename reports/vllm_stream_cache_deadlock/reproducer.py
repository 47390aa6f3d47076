"""Two streams outgrow the KV cache together, and wait for ever. It runs only the scheduler."""

import sys
import tempfile

import torch
from transformers import LlamaConfig
from vllm import EngineArgs, SamplingParams
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

with tempfile.TemporaryDirectory() as folder:
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    options = {"max_model_len": 128, "block_size": 16, "enable_prefix_caching": False}
    config = EngineArgs(
        folder, skip_tokenizer_init=True, enforce_eager=True, async_scheduling=False, **options
    ).create_engine_config()
config.cache_config.num_gpu_blocks = 10
spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=1, dtype=torch.float32)
group = KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(spec)})
scheduler = Scheduler(config, KVCacheConfig(10, [], [group]), StructuredOutputManager(config), 16)


def send(length):
    for name in "ab":
        params = SamplingParams(max_tokens=1)
        scheduler.add_request(Request(name, [5] * length, params, None, resumable=True))


def run(steps):
    for _ in range(steps):
        step = scheduler.schedule()
        names = list(step.num_scheduled_tokens)
        scheduler.update_from_output(step, ModelRunnerOutput(names, [[7] for _ in names]))


send(60)
run(1)
send(50)  # either stream now needs 7 of the 9 blocks, and holds 4
for name in "ab":  # a request that is not resumable closes its stream's input
    scheduler.add_request(Request(name, [0], SamplingParams(max_tokens=1), None))
run(100)
if scheduler.requests:
    sys.exit(f"BUG: {list(scheduler.requests)} still wait after 100 steps, and nothing runs")
