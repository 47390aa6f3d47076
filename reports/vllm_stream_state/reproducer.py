"""A hybrid model's second turn in a stream differs from a plain request of the same context."""

import asyncio
import os
import sys
import tempfile

import torch
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig
from vllm import AsyncEngineArgs, SamplingParams
from vllm.engine.protocol import StreamingInput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

FIRST, SECOND = [11, 12, 13, 14], [21, 22]
OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": 64,
    "max_num_batched_tokens": 16,
    "max_num_seqs": 2,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 16 << 20,
    "attention_backend": "TRITON_ATTN",
    "gdn_prefill_backend": "triton",
    "compilation_config": {"custom_ops": ["none"]},
}
# The bug does not depend on the choice of kernels. These also run on a simulated GPU.
os.environ.update(FLASHINFER_USE_CUDA_NORM="1", VLLM_GDN_DECODE_KERNEL="triton")


def save_a_tiny_hybrid(folder):
    torch.manual_seed(0)
    config = Qwen3_5TextConfig(
        vocab_size=256,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=256,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        initializer_range=0.08,
    )
    Qwen3_5ForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)


def params(**more):
    kind = RequestOutputKind.DELTA
    return SamplingParams(temperature=0, max_tokens=3, logprobs=0, output_kind=kind, **more)


async def chunks():
    """The first token ends its turn and is dropped, but the next step has already consumed it."""
    stops_at_once = params(allowed_token_ids=[7], stop_token_ids=[7])
    yield StreamingInput({"prompt_token_ids": FIRST}, stops_at_once)
    yield StreamingInput({"prompt_token_ids": SECOND})


async def answer(llm, prompt, name):
    outputs = [each async for each in llm.generate(prompt, params(ignore_eos=True), name)]
    tables = [table for each in outputs for one in each.outputs for table in one.logprobs or ()]
    return [(token, round(e.logprob, 2)) for table in tables for token, e in table.items()]


async def main(folder):
    save_a_tiny_hybrid(folder)
    arguments = AsyncEngineArgs(folder, enforce_eager=True, async_scheduling=True, **OPTIONS)
    llm = AsyncLLM.from_engine_args(arguments)
    try:
        plain = await answer(llm, {"prompt_token_ids": FIRST + SECOND}, "plain")
        second = (await answer(llm, chunks(), "stream"))[1:]
    finally:
        llm.shutdown()
    print("Tokens and their logprobs:", plain, second)
    if any(a[0] != b[0] or abs(a[1] - b[1]) > 0.1 for a, b in zip(plain, second, strict=True)):
        return f"BUG: the second turn has {second}; a plain request of its context has {plain}"
    return 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model:
        sys.exit(asyncio.run(main(model)))
