"""On a B200, shows which kernel vLLM picks for one decode of a layer with a soft cap."""

import inspect
import json
import sys
import tempfile
from pathlib import Path

import torch
from flashinfer.decode import trtllm_batch_decode_with_kv_cache
from vllm.config import AttentionConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout

LAYER = "model.layers.0.self_attn.attn"
MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 1, "hidden_size": 256}

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "config.json").write_text(json.dumps(MODEL))
    config = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=32,
        dtype="float16",
        attention_config=AttentionConfig(backend="FLASHINFER"),
    ).create_engine_config()

starts, lengths = torch.tensor([0, 1], dtype=torch.int32), torch.tensor([20], dtype=torch.int32)
one_decode = CommonAttentionMetadata(
    query_start_loc=starts.cuda(),
    query_start_loc_cpu=starts,
    seq_lens=lengths.cuda(),
    seq_lens_cpu_upper_bound=lengths,
    num_reqs=1,
    num_actual_tokens=1,
    max_query_len=1,
    max_seq_len=20,
    block_table_tensor=torch.ones(1, 1, dtype=torch.int32, device="cuda"),
    slot_mapping=torch.tensor([51], device="cuda"),
)

torch.set_default_dtype(config.model_config.dtype)
with set_current_vllm_config(config):
    with torch.device("cuda"):
        layer = Attention(
            4,
            64,
            64**-0.5,
            1,
            logits_soft_cap=30.0,
            per_layer_sliding_window=128,
            cache_config=config.cache_config,
            prefix=LAYER,
        )
    described = layer.get_kv_cache_config(config)
    layouts = [each.name for each in layer.attn_backend.supported_kv_cache_layouts()]
    resolve_kv_cache_layout(config, [layouts], [described])
    builder = layer.attn_backend.get_builder_cls()(
        described.spec, [LAYER], config, torch.device("cuda")
    )
    decode = builder.build(0, one_decode).decode

arguments = inspect.signature(trtllm_batch_decode_with_kv_cache).parameters
if hasattr(decode, "kernel") and not any("cap" in name.split("_") for name in arguments):
    sys.exit(f"BUG: a layer with a soft cap decodes with {decode.kernel}, which takes none")
assert decode.wrapper._logits_soft_cap == 30.0
