"""On a B200, plans one decode on an fp8 cache with trtllm-gen turned off."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from vllm.config import AttentionConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout

LAYER = "model.layers.0.self_attn.attn"
MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 1, "hidden_size": 1024}

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "config.json").write_text(json.dumps(MODEL))
    config = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=32,
        dtype="bfloat16",
        kv_cache_dtype="fp8",
        attention_config=AttentionConfig(backend="FLASHINFER", use_trtllm_attention=False),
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
        layer = Attention(4, 256, 256**-0.5, 1, cache_config=config.cache_config, prefix=LAYER)
    described = layer.get_kv_cache_config(config)
    layouts = [each.name for each in layer.attn_backend.supported_kv_cache_layouts()]
    resolve_kv_cache_layout(config, [layouts], [described])
    builder = layer.attn_backend.get_builder_cls()(
        described.spec, [LAYER], config, torch.device("cuda")
    )
    try:
        builder.build(0, one_decode)
    except NotImplementedError as error:
        if "e4m3 query" not in str(error):
            raise
        sys.exit(f"BUG: vLLM plans FA2 with {builder.q_data_type_decode} queries: {error}")
