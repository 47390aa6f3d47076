"""Generates a seeded two-layer Llama, and the draft models that go with it."""

from __future__ import annotations

import functools
import json
import random
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_vllm_guard.core.cache import build_once, fingerprint

Weights = dict[str, NDArray[np.float32]]

VOCABULARY = 128
END_OF_TEXT = 2
LAYERS = 2
HEADS = 2
HEAD_SIZE = 64
"""This is the smallest size that every GPU backend takes. There is one KV head."""
HIDDEN = HEADS * HEAD_SIZE
ROPE_BASE = 10000.0
NORM_EPSILON = 1e-6
WINDOW = 20
"""The first layer of the windowed model sees a little more than a block."""

_END = "</s>"  # as a special token, `t2` would split `t21`
_DRAFT_NOISE = 0.05
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "rms_norm_eps": NORM_EPSILON,
    "rope_theta": ROPE_BASE,
    "hidden_act": "silu",
    "torch_dtype": "float32",
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": END_OF_TEXT,
}


def text_of(token: int) -> str:
    return f"t{token}"


def tokens_in(text: str) -> list[int]:
    return [int(word[1:]) for word in text.split()]


def seeded_tokens(seed: str, count: int) -> list[int]:
    draw = random.Random(seed)
    return [draw.randrange(END_OF_TEXT + 1, VOCABULARY) for _ in range(count)]


class _Draw:
    def __init__(self, seed: int) -> None:
        self._random = np.random.RandomState(seed)  # NumPy never changes this generator's output

    def matrix(self, rows: int, columns: int = HIDDEN, gain: float = 1) -> NDArray[np.float32]:
        return np.asarray(self._random.randn(rows, columns) * gain / columns**0.5, np.float32)

    def layer(self, prefix: str) -> Weights:
        """Draws a layer with sharp, strong attention, so that one wrong key changes the tokens."""
        parts = {
            "input_layernorm": _ones(),
            "self_attn.q_proj": self.matrix(HIDDEN, gain=2.25),
            "self_attn.k_proj": self.matrix(HEAD_SIZE, gain=2.25),
            "self_attn.v_proj": self.matrix(HEAD_SIZE),
            "self_attn.o_proj": self.matrix(HIDDEN, gain=2),
            "post_attention_layernorm": _ones(),
            **{f"mlp.{name}_proj": self.matrix(HIDDEN) for name in ("gate", "up", "down")},
        }
        return {f"{prefix}.{name}.weight": weight for name, weight in parts.items()}


def _ones() -> NDArray[np.float32]:
    return np.ones(HIDDEN, np.float32)


@functools.cache
def target_weights() -> Weights:
    draw = _Draw(0)
    weights = {
        "model.embed_tokens.weight": draw.matrix(VOCABULARY, gain=HIDDEN**0.5),
        "model.norm.weight": _ones(),
        "lm_head.weight": draw.matrix(VOCABULARY, gain=3),
    }
    weights["lm_head.weight"][END_OF_TEXT] = 0  # never the likeliest, so lengths are as asked
    for index in range(LAYERS):
        weights |= draw.layer(f"model.layers.{index}")
    return weights


def folder_of(name: str) -> Path:
    """Returns a model's folder. `name` is `target`, `windowed` or a kind of speculation."""
    return build_once(f"models/{fingerprint(Path(__file__).read_text())}", _write_all) / name


def _write_all(root: Path) -> None:
    target, draw = target_weights(), _Draw(1)
    _write(root / "target", target)
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
    kinds |= {"architectures": ["MistralForCausalLM"], "model_type": "ministral"}
    _write(root / "windowed", target, **kinds, head_dim=HEAD_SIZE)
    _write(root / "accepted", target)
    _write(root / "rejected", {**target, "lm_head.weight": -target["lm_head.weight"]})
    noisy = {
        name: weight + draw.matrix(len(weight), gain=_DRAFT_NOISE * weight.std() * HIDDEN**0.5)
        for name, weight in target.items()
        if weight.ndim == 2
    }
    _write(root / "mixed", target | noisy)

    eagle = {"fc.weight": draw.matrix(HIDDEN, 2 * HIDDEN), **draw.layer("layers.0")}
    del eagle["layers.0.input_layernorm.weight"]
    _write(root / "eagle", eagle, num_hidden_layers=1)

    # MiMo has an MTP layer. With its biases at zero, it computes what the target does.
    head = "model.mtp_layers.0"
    mimo = {**target, **draw.layer(head), f"{head}.input_proj.weight": eagle["fc.weight"]}
    mimo |= {f"{head}.{name}_layernorm.weight": _ones() for name in ("token", "hidden", "final")}
    for name in [name for name in mimo if name.endswith(tuple(f"{x}_proj.weight" for x in "qkv"))]:
        if "self_attn" in name:
            mimo[name.replace(".weight", ".bias")] = np.zeros(len(mimo[name]), np.float32)
    kind = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2"}
    _write(root / "mtp", mimo, num_nextn_predict_layers=1, **kind)


def _write(folder: Path, weights: Weights, **config: Any) -> None:
    from safetensors.numpy import save_file

    folder.mkdir()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_CONFIG | config))
    _write_tokenizer(folder, VOCABULARY, END_OF_TEXT)


def tokenizer_for(vocabulary: int, end: int) -> Path:
    """Returns the folder of a tokenizer that spells a miniature's tokens as the tiny model's."""

    def write(folder: Path) -> None:
        _write_tokenizer(folder, vocabulary, end)
        (folder / "config.json").write_text(json.dumps(_CONFIG))  # vLLM waits for one

    return build_once(f"models/{fingerprint(Path(__file__).read_text(), vocabulary, end)}", write)


def _write_tokenizer(folder: Path, vocabulary: int, end: int) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {_END if token == end else text_of(token): token for token in range(vocabulary)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token=text_of(0)))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
