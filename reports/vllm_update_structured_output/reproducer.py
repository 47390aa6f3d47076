"""An update's structured output is ignored. It runs only the scheduler and the grammar."""

import sys
import tempfile
import time

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, PreTrainedTokenizerFast
from vllm import EngineArgs, SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

WORDS = ["</s>", "a", "b", "c"]
words = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(WORDS)}, "a"))
words.decoder = decoders.Fuse()
with tempfile.TemporaryDirectory() as folder:
    LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=4).save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained(folder)
    options = {"max_model_len": 128, "block_size": 16, "enable_prefix_caching": False}
    arguments = EngineArgs(folder, enforce_eager=True, async_scheduling=False, **options)
    config = arguments.create_engine_config()
    grammars = StructuredOutputManager(config)
config.cache_config.num_gpu_blocks = 10
spec = AttentionSpec(block_size=16, num_kv_heads=1, head_size=1, dtype=torch.float32)
group = KVCacheGroup.from_layers({"layer": FullAttentionManager.layer_config(spec)})
scheduler = Scheduler(config, KVCacheConfig(10, [], [group]), grammars, 16)


def allowed_in_a_turn(name, regex=None):
    """Adds one chunk of a stream as the engine core does, and returns what its token may be."""
    wanted = regex and StructuredOutputsParams(regex=regex)
    if wanted:
        wanted._backend = "xgrammar"  # the front end chooses it
    params = SamplingParams(max_tokens=1, structured_outputs=wanted)
    chunk = Request(name, [1, 2], params, None, resumable=True)
    grammars.grammar_init(chunk)
    scheduler.add_request(chunk)
    while not (step := scheduler.schedule()).num_scheduled_tokens:
        time.sleep(0.1)  # the grammar is compiling
    mask = scheduler.get_grammar_bitmask(step)
    bits = int(mask.grammar_bitmask[0, 0]) if mask else -1
    scheduler.update_from_output(step, ModelRunnerOutput([name], [[3]]))
    return [word for id_, word in enumerate(WORDS) if bits >> id_ & 1]


assert allowed_in_a_turn("control", "c+") == ["c"]
allowed_in_a_turn("talk")
if (allowed := allowed_in_a_turn("talk", "c+")) != ["c"]:
    sys.exit(f"BUG: the second chunk asked for the regex c+, and may sample any of {allowed}")
