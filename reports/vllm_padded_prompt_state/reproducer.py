"""A hybrid model answers a prompt of one token otherwise when another request is running."""

import os
import sys
import tempfile

import torch
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig
from vllm import LLM, SamplingParams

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


def add(engine, name, prompt, length):
    params = SamplingParams(temperature=0, max_tokens=length, logprobs=0, ignore_eos=True)
    engine.add_request(name, {"prompt_token_ids": prompt}, params)


def answer_to_one_token(engine, name):
    add(engine, name, [5], 3)
    while True:
        for output in engine.step():
            if output.request_id == name and output.finished:
                tables = output.outputs[0].logprobs
                return [(token, round(e.logprob, 2)) for t in tables for token, e in t.items()]


def main(folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that each step is ours to take
    save_a_tiny_hybrid(folder)
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    llm = LLM(folder, enforce_eager=True, speculative_config=drafts, **OPTIONS)
    alone = answer_to_one_token(llm.llm_engine, "alone")
    add(llm.llm_engine, "bystander", [9, 8, 7, 6], 20)
    for _ in range(2):
        llm.llm_engine.step()
    beside = answer_to_one_token(llm.llm_engine, "beside")
    print("Tokens and their logprobs:", alone, beside)
    if any(a[0] != b[0] or abs(a[1] - b[1]) > 0.1 for a, b in zip(alone, beside, strict=True)):
        return f"BUG: the answer is {alone} alone, and {beside} beside a running request"
    return 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as model:
        sys.exit(main(model))
