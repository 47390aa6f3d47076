"""A miniature's weights let faults show, while rounding alone moves its answers little."""

import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pytest_vllm_guard.core.variables import changed_variables
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import architectures, checkpoints, routing, seeding
from pytest_vllm_guard.engine.miniature.reference import Reference

SIZES = {
    "num_hidden_layers": 12,
    "hidden_size": 1024,
    "intermediate_size": 3000,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 70_000,
    "max_position_embeddings": 32_768,
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 700}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 2048}


def config_of(model_type, name, **settings):
    return SIZES | {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]} | settings


CONFIGS = {
    "dense": config_of("llama", "Llama", rope_scaling=YARN, attention_bias=True),
    "windowed": config_of("gemma2", "Gemma2", sliding_window=1024, query_pre_attn_scalar=64),
    "scaled": config_of(
        "granite", "Granite", embedding_multiplier=9.0, logits_scaling=7.0, tie_word_embeddings=True
    ),
    "grouped": config_of(
        "glm4_moe", "Glm4Moe", n_routed_experts=96, n_group=4, topk_group=2, **ROUTED
    ),
    "hybrid": config_of(
        "qwen3_next", "Qwen3Next", num_experts=64, full_attention_interval=2, **ROUTED
    ),
}
TOKENS = seeding.probe("test", 1, 200).tolist()


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with changed_variables({"VLLM_GUARD_CACHE": str(tmp_path_factory.mktemp("cache"))}):
        yield


def built(kind, seed=0):
    return checkpoints.build(CONFIGS[kind], None, None, seed)


def answers(checkpoint, dtype=torch.bfloat16, cache="auto", online=None):
    return Reference(checkpoint, dtype, cache, online).logprobs(TOKENS, 0)


@pytest.mark.parametrize("kind", CONFIGS)
def test_rounding_is_small_beside_the_spread_of_the_answers(kind):
    exact, rounded = answers(built(kind))
    assert 1.6 < exact.std(-1).mean() < 2.5
    assert 0.004 < (exact - rounded).abs().mean() < 0.025
    assert (exact - rounded).abs().max() < 0.2
    assert (exact.argmax(-1) == torch.tensor(TOKENS)).float().mean() < 0.02


@pytest.mark.parametrize(
    ("kind", "settings", "zeroed"),
    [
        ("dense", {"rope_scaling": YARN | {"original_max_position_embeddings": 256}}, None),
        ("dense", {}, "k_proj.bias"),
        ("windowed", {"sliding_window": 81}, None),
        ("windowed", {"attn_logit_softcapping": None}, None),
        ("windowed", {"query_pre_attn_scalar": 84}, None),
        ("grouped", {"topk_group": 1}, None),
        ("grouped", {"topk_group": 4}, None),
        ("grouped", {}, "e_score_correction_bias"),
        ("grouped", {}, "experts.3.down_proj.weight"),
        ("hybrid", {"rope_theta": 5000.0}, None),
        ("hybrid", {}, "k_norm.weight"),
        ("hybrid", {}, "A_log"),
    ],
)
def test_a_planted_fault_is_far_above_rounding(kind, settings, zeroed, tmp_path):
    checkpoint = built(kind)
    faulty = shutil.copytree(checkpoint.plain, tmp_path / "faulty")
    config = json.loads((faulty / "config.json").read_text())
    (faulty / "config.json").write_text(json.dumps(config | settings))
    tensors = load_file(checkpoint.plain / "model.safetensors")
    tensors |= {name: 0 * each for name, each in tensors.items() if name.endswith(zeroed or "?")}
    save_file(tensors, faulty / "model.safetensors", metadata={"format": "pt"})
    exact, rounded = answers(checkpoint)
    wrong, _ = answers(dataclasses.replace(checkpoint, plain=faulty))
    assert (wrong - exact).abs().max() > 4 * (rounded - exact).abs().max()


def test_a_recurrent_state_is_remembered():
    reference = Reference(built("hybrid"), torch.bfloat16, "auto", None)
    reference.mute(1)  # Only this layer has attention, which would remember too.
    exact, rounded = reference.logprobs(TOKENS[:60], 55)
    other, _ = reference.logprobs(TOKENS[100:130] + TOKENS[30:60], 55)
    assert (other - exact).abs().mean() > 10 * (rounded - exact).abs().mean()


@pytest.mark.parametrize("seed", range(3))
def test_no_choice_of_experts_is_close(seed):
    model = architectures.load(built("grouped", seed).plain)
    assert routing.narrowest_margin(model, torch.tensor([TOKENS])) > 0.05


def test_a_near_tie_between_experts_is_noticed():
    model = architectures.load(built("grouped").plain)
    for name, router in routing.routers_in(model).items():
        router.copy_(seeding.normal(name, 0, *router.shape) / 16)
    assert routing.narrowest_margin(model, torch.tensor([TOKENS])) < 0.01


@pytest.mark.parametrize("kind", ["dense", "scaled"])
def test_the_token_alone_often_tells_the_next(kind):
    model = architectures.load(built(kind).plain)
    alone = model.lm_head(model.model.norm(model.model.embed_tokens(torch.tensor(TOKENS))))
    exact, _ = answers(built(kind))
    assert 0.3 < (alone.argmax(-1) == exact.argmax(-1)).float().mean() < 0.7


def test_each_narrower_type_rounds_more():
    def error(*how):
        exact, rounded = answers(built("dense"), *how)
        return (exact - rounded).abs().mean()

    assert error(torch.float32) < 1e-5
    assert 4 * error(torch.float16) < error(torch.bfloat16)
    assert 3 * error(torch.bfloat16) < error(torch.bfloat16, "fp8") < 0.15
    assert 6 * error(torch.bfloat16) < error(torch.bfloat16, "auto", "fp8") < 0.25


def test_the_seed_alone_decides_the_weights(tmp_path):
    with changed_variables({"VLLM_GUARD_CACHE": str(tmp_path)}):
        again = built("grouped")
    assert again.folder != built("grouped").folder
    assert again.digest == built("grouped").digest != built("grouped", 1).digest


def test_models_that_shrink_alike_share_a_checkpoint():
    deeper = checkpoints.build(CONFIGS["dense"] | {"num_hidden_layers": 40}, None, None, 0)
    assert deeper.folder == built("dense").folder
    assert "It has 2 layers of 40." in deeper.differs


def test_a_formats_list_follows_the_layers_that_are_kept():
    ignored = ["model.layers.3.mlp.gate", "model.layers.7.mlp.gate"]
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ignored}
    config = CONFIGS["grouped"] | {"first_k_dense_replace": 3, "quantization_config": settings}
    written = json.loads(
        (checkpoints.build(config, None, None, 0).folder / "config.json").read_text()
    )
    assert written["quantization_config"]["ignored_layers"] == ["model.layers.1.mlp.gate"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "unheard_of"}, "has no model of the type"),
        ({"architectures": ["LlamaConfig"]}, "has no LlamaConfig"),
        ({"head_dim": 2**20}, "million parameters"),
        ({"hidden_act": "unheard_of"}, "cannot"),
    ],
)
def test_what_cannot_be_made_is_not_checked(settings, reason):
    with pytest.raises(NotChecked, match=reason):
        checkpoints.build(CONFIGS["dense"] | settings, None, None, 0)


def test_yarn_sharpens_latent_attention_in_every_transformers():
    rope = YARN | {"factor": 40.0, "mscale": 0.707, "mscale_all_dim": 0.707}
    latent = {"q_lora_rank": None, "num_key_value_heads": 16, "first_k_dense_replace": 12}
    config = config_of("deepseek_v2", "DeepseekV2", rope_scaling=rope, **latent, **ROUTED)
    model = architectures.load(checkpoints.build(config, None, None, 0).plain)
    assert model.model.layers[0].self_attn.scaling == pytest.approx(0.114721, rel=1e-4)


def test_layers_are_found_when_the_embedding_lies_a_level_deeper():
    config = config_of("modernbert-decoder", "ModernBertDecoder")
    model = architectures.empty_model(config, "meta")
    assert architectures.layers_in(model) is model.model.layers


def test_no_token_of_an_answer_is_taken_for_a_placeholder():
    checkpoint = checkpoints.build(CONFIGS["dense"] | {"image_token_id": 69_000}, None, None, 0)
    model, seen = architectures.load(checkpoint.plain), []
    model.register_forward_pre_hook(lambda *_: seen.append(model.config.image_token_id))
    architectures.logits_of(model, torch.tensor([TOKENS]))
    assert seen == [-1] != [model.config.image_token_id]
