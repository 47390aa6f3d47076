"""Rehearsals of checkpoints of which only the headers exist."""

import json
import re

import pytest

from tests.support.helpers import NEWEST
from tests.support.shards import header_of, write_files

WIDTH, INNER, VOCABULARY = 1024, 4096, 32000
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2048,
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
}
LAYER = "model.layers.0"
PROJECTIONS = {
    **{f"{LAYER}.self_attn.{name}_proj": [WIDTH, WIDTH] for name in "qkvo"},
    **{f"{LAYER}.mlp.{name}_proj": [INNER, WIDTH] for name in ("gate", "up")},
    f"{LAYER}.mlp.down_proj": [WIDTH, INNER],
}
SHAPES = {
    **PROJECTIONS,
    **dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, WIDTH)),
    **{f"{LAYER}.{name}_layernorm": [WIDTH] for name in ("input", "post_attention")},
    "model.norm": [WIDTH],
}
TENSORS = {f"{name}.weight": ("BF16", shape) for name, shape in SHAPES.items()}
SMALL = ["--enforce-eager", "--max-model-len=1024", "--max-num-seqs=8"]


@pytest.fixture
def rehearse(vllm_guard, tmp_path):
    def run(tensors, *flags, **config):
        files = {
            "config.json": json.dumps(CONFIG | config).encode(),
            "model.safetensors": header_of(tensors)[0],
        }
        model, record = write_files(tmp_path / "model", files), tmp_path / "record.json"
        serve = ["vllm", "serve", model, *SMALL, "--gpu-memory-utilization=0.1", *flags]
        done = vllm_guard(
            "rehearse", "--only=full", "--gpu=h100", "--json", record, "--", *serve, stack=NEWEST
        )
        return done.status, json.loads(record.read_text())["deployments"]["h100"]["rehearsal"]

    return run


def test_a_good_checkpoint_passes(rehearse, tmp_path):
    status, rehearsal = rehearse(TENSORS)
    assert (status, rehearsal["finished"]) == (0, True)
    assert rehearsal["checkpoint"] == f"the safetensors headers of the folder {tmp_path / 'model'}"


def test_scales_that_were_not_read_are_not_refused(rehearse):
    scales = [f"{name}.{kind}_scale" for name in PROJECTIONS for kind in ("weight", "input")]
    scales += [f"{LAYER}.self_attn.{name}_scale" for name in "kv"]
    tensors = TENSORS | dict.fromkeys(scales, ("F32", []))
    tensors |= {f"{name}.weight": ("F8_E4M3", shape) for name, shape in PROJECTIONS.items()}
    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
    # With this cache, the default backend is in the CuTe DSL, which would be a gap.
    flags = ("--kv-cache-dtype=fp8", "--attention-backend=TRITON_ATTN")
    status, rehearsal = rehearse(tensors, *flags, quantization_config=fp8)
    assert (status, rehearsal["finished"]) == (0, True)
    assert rehearsal["checkpoint"]


@pytest.mark.parametrize(
    ("removed", "added", "error"),
    [
        ("model.norm", {"model.last_norm": [WIDTH]}, "no module or parameter named '.*last_norm"),
        ("model.norm", {}, "not initialized from checkpoint: {'model.norm.weight'}"),
        (f"{LAYER}.mlp.down_proj", {f"{LAYER}.mlp.down_proj": [WIDTH, INNER // 2]}, "exceeds"),
    ],
    ids=["renamed", "missing", "shape"],
)
def test_a_bad_checkpoint_fails_to_load_with_vllms_error(rehearse, removed, added, error):
    tensors = {name: tensor for name, tensor in TENSORS.items() if name != f"{removed}.weight"}
    tensors |= {f"{name}.weight": ("BF16", shape) for name, shape in added.items()}
    status, rehearsal = rehearse(tensors)
    assert (status, rehearsal["failure"]["stage"]) == (1, "load")
    assert re.search(error, str(list(rehearsal["failure"]["finding"].values())))
