"""The miniature's drafters, run by a few lines that follow each method's definition."""

import pytest
import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.datatypes.model_configs import MLA
from pytest_vllm_guard.engine.miniature.drafters import eagle, with_mtp
from tests.support.checkpoints import tensors_of

WORDS, WIDTH = 512, 256
SUCCESSORS = torch.arange(WORDS).roll(7)
DRAFTER = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 1,
    "vocab_size": 128256,
    "bos_token_id": 128000,
}
TARGET = {"num_hidden_layers": 4, "bos_token_id": 1}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def target(neutral=1.0):
    """Each token has one successor, which only the right final norm finds."""
    embedding, gains = noise(WORDS, WIDTH), noise(WIDTH).sign()
    head = torch.empty_like(embedding)
    head[SUCCESSORS] = embedding * gains / 16
    tensors = {
        "model.embed_tokens": embedding,
        "model.norm": gains - 1 + neutral,
        "lm_head": head,
        "model.layers.0.post_attention_layernorm": torch.full((WIDTH,), neutral),
        "model.layers.0.self_attn.q_proj": noise(8, WIDTH),
        "model.layers.1.linear_attn.out_proj": noise(8, WIDTH),
    }
    return {f"{name}.weight": each for name, each in tensors.items()}


def normed(values):
    return rms_norm(values, values.shape[-1:])


def run_layer(tensors, name, head_size, inputs, residual):
    def product(part, values):
        return values @ tensors[f"{name}.{part}_proj.weight"].T

    heads = [
        product(f"self_attn.{part}", inputs).unflatten(1, (-1, head_size)).transpose(0, 1)
        for part in "qkv"
    ]
    mixed = scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    residual = residual + product("self_attn.o", mixed.transpose(0, 1).flatten(1))
    inner = silu(product("mlp.gate", normed(residual))) * product("mlp.up", normed(residual))
    return residual + product("mlp.down", inner)


def test_eagle_drafts_the_successor():
    ends = target()
    config, tensors = eagle("eagle", DRAFTER, TARGET, ends)
    joined = torch.cat([tensors["embed_tokens.weight"], noise(WORDS, WIDTH).flip(0)], 1)
    hidden = joined @ tensors["fc.weight"].T
    hidden = run_layer(tensors, "layers.0", config["head_dim"], hidden, hidden)
    assert torch.equal((hidden @ ends["lm_head.weight"].T).argmax(1), SUCCESSORS)
    assert (config["head_dim"], config["bos_token_id"]) == (128, 1)


@pytest.mark.parametrize("speculators", [False, True])
def test_eagle3_drafts_the_successor_three_times_in_a_row(speculators):
    ends = target(neutral=0.0)
    own = {"transformer_layer_config": DRAFTER} if speculators else DRAFTER
    config, tensors = eagle("eagle3", own | {"draft_vocab_size": 32000}, TARGET, ends)
    known = tensors["d2t"] + torch.arange(config["draft_vocab_size"])
    assert torch.equal(tensors["t2d"].nonzero()[:, 0], known)
    assert len(known) < WORDS
    assert torch.equal(tensors["norm.weight"], 1 + ends["model.norm.weight"])
    hidden, tokens = noise(WORDS, 3 * WIDTH) @ tensors["fc.weight"].T, torch.arange(WORDS)
    for _ in range(3):
        inputs = torch.cat([normed(ends["model.embed_tokens.weight"][tokens]), normed(hidden)], 1)
        residual = normed(hidden) if speculators else hidden
        name = "layers.0" if speculators else "midlayer"
        hidden = run_layer(tensors, name, 128, inputs, residual)
        logits = normed(hidden) * tensors["norm.weight"] @ tensors["lm_head.weight"].T
        tokens = SUCCESSORS[tokens]
        assert torch.equal(known[logits.argmax(1)] == tokens, tensors["t2d"][tokens])


@pytest.mark.parametrize(("depth", "ids"), [(2, [0, 1, 2]), (4, [1, 2, 3]), (6, [3, 4, 5])])
def test_the_auxiliary_layers_exist(depth, ids):
    key = "eagle_aux_hidden_state_layer_ids"
    own = DRAFTER | {"eagle_config": {key: [1, 17, 33]}}
    config, _ = eagle("eagle3", own, {"num_hidden_layers": depth}, target())
    assert config[key] == config["eagle_config"][key] == ids


def test_an_extra_layer_has_deepseeks_names():
    plain = tensors_of(MLA | {"num_nextn_predict_layers": 0})
    tensors = {name: torch.ones(()).expand(shape) for name, (_, shape) in plain.items()}
    assert {name: list(each.shape) for name, each in with_mtp(tensors, MLA).items()} == {
        name: list(shape) for name, (_, shape) in tensors_of(MLA).items()
    }


def test_qwens_mtp_has_full_attention_and_drafts_the_successor():
    tensors = with_mtp(target(neutral=0.0), {"text_config": {"model_type": "qwen3_5_text"}})
    assert "mtp.layers.0.self_attn.q_proj.weight" in tensors

    def norm(name, values):
        return normed(values) * (1 + tensors[f"mtp.{name}.weight"])

    embedding = tensors["model.embed_tokens.weight"]
    halves = norm("pre_fc_norm_embedding", embedding), norm("pre_fc_norm_hidden", embedding.flip(0))
    hidden = norm("norm", torch.cat(halves, 1) @ tensors["mtp.fc.weight"].T)
    assert torch.equal((hidden @ tensors["lm_head.weight"].T).argmax(1), SUCCESSORS)


def test_an_unknown_drafter_is_named():
    with pytest.raises(NotChecked, match="ernie4_5_moe"):
        with_mtp(target(), {"model_type": "ernie4_5_moe"})
    with pytest.raises(NotChecked, match="llama4_text"):
        eagle("eagle", DRAFTER | {"model_type": "llama4_text"}, TARGET, target())
