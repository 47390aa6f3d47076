"""A miniature's config keeps what makes a model its kind, and loses its size."""

import copy
import itertools

import pytest

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature.shrinking import differences, original_layers, shrink
from pytest_vllm_guard.engine.miniature.widths import Shares

DENSE = {
    "num_hidden_layers": 24,
    "hidden_size": 3072,
    "intermediate_size": 9000,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 90_000,
    "max_position_embeddings": 65_536,
    "bos_token_id": 80_000,
    "eos_token_id": [80_001, 80_000],
}
ROUTED = {
    "n_routed_experts": 192,
    "n_group": 8,
    "topk_group": 3,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1500,
    "first_k_dense_replace": 4,
}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 768, "num_key_value_heads": 24}
LINEAR = {
    "full_attention_interval": 3,
    "linear_num_key_heads": 12,
    "linear_num_value_heads": 24,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
MAMBA = {"mamba_expand": 2, "mamba_n_heads": 96, "mamba_d_head": 64, "mamba_d_state": 128}
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 4096}
TOWER = {"depth": 20, "hidden_size": 960, "num_heads": 12, "out_hidden_size": 3072}


def without(config, key):
    return {name: value for name, value in config.items() if name != key}


def picked(config, *keys):
    return tuple(config[key] for key in keys)


def test_an_inner_width_that_vllm_works_out_stays_four_times_the_stream():
    config = without(DENSE, "head_dim") | {"num_key_value_heads": 1, "ffn_hidden_size": 4 * 3072}
    assert picked(shrink(config), "hidden_size", "ffn_hidden_size") == (1024, 4096)
    assert shrink(config | {"ffn_hidden_size": 9000})["ffn_hidden_size"] == 384


def test_heads_keep_their_size_and_ratio():
    original = copy.deepcopy(DENSE)
    small = shrink(original)
    assert picked(small, "num_attention_heads", "num_key_value_heads", "head_dim") == (6, 2, 128)
    assert picked(small, "num_hidden_layers", "hidden_size", "vocab_size") == (2, 256, 1024)
    assert list(small) == list(DENSE)
    assert original == DENSE


def test_a_model_with_no_head_size_is_as_wide_as_its_heads():
    small = shrink(without(DENSE, "head_dim"))
    assert picked(small, "hidden_size", "num_attention_heads") == (6 * 128, 6)
    assert "head_dim" not in small


def test_a_class_that_knows_a_head_size_is_given_it():
    def complete(config):
        return {"head_dim": config["hidden_size"] // config["num_attention_heads"]} | config

    small = shrink(without(DENSE, "head_dim"), complete)
    assert picked(small, "hidden_size", "head_dim") == (256, 128)


def test_a_class_may_insist_on_whole_heads():
    def complete(config):
        if config["hidden_size"] % config["num_attention_heads"]:
            raise NotChecked("The heads do not divide the width.")
        return config

    assert shrink(DENSE, complete)["hidden_size"] == 384


def test_only_defaults_that_must_change_are_added():
    def complete(config):
        kinds = ["local", "global"] * (config["num_hidden_layers"] // 2)
        return {"vocab_size": 50_000, "rms_norm_eps": 1e-6, "layer_types": kinds} | config

    small = shrink(without(DENSE, "vocab_size"), complete)
    assert set(small) == set(DENSE)
    assert small["vocab_size"] == 1024


def test_layers_with_fewer_kv_heads_keep_their_own_ratio():
    own = {"num_global_key_value_heads": 2, "per_layer_config": {"5": {"num_key_value_heads": 2}}}
    small = shrink(DENSE | own)
    assert picked(small, "num_attention_heads", "num_key_value_heads") == (12, 4)
    assert small["num_global_key_value_heads"] == 1
    assert small["per_layer_config"] == {"1": {"num_key_value_heads": 1}}


@pytest.mark.parametrize(
    ("given", "kept", "cut"),
    [
        ({"layer_types": list("aaaaab") * 4}, [0, 5], {"layer_types": ["a", "b"]}),
        ({"first_k_dense_replace": 4}, [0, 4], {"first_k_dense_replace": 1}),
        ({"full_attention_interval": 3}, [0, 1, 2], {"full_attention_interval": 3}),
        ({"attn_layer_period": 8, "attn_layer_offset": 2}, [0, 1, 2], {"attn_layer_offset": 2}),
        ({"attn_layer_indices": [9, 18]}, [0, 9], {"attn_layer_indices": [1]}),
        ({"hybrid_override_pattern": "M-M-M*" * 4}, [0, 1, 5], {"hybrid_override_pattern": "M-*"}),
        (
            {"layer_types": list("aab") * 8, "num_kv_shared_layers": 6},
            [0, 2, 18, 20],
            {"layer_types": list("abab"), "num_kv_shared_layers": 2},
        ),
        (
            {"compress_ratios": [0, 0] + [4, 128] * 11 + [0], "num_nextn_predict_layers": 1},
            [0, 2, 3, 24],
            {"compress_ratios": [0, 4, 128, 0], "num_nextn_predict_layers": 1},
        ),
    ],
    ids=["a list", "dense", "an interval", "a period", "numbers", "a pattern", "shared", "MTP"],
)
def test_each_kind_of_layer_is_kept(given, kept, cut):
    small = shrink(DENSE | given)
    assert original_layers(DENSE | given) == kept
    assert small["num_hidden_layers"] == sum(layer < 24 for layer in kept)
    assert {key: small[key] for key in cut} == cut


def test_a_drafter_may_ask_for_more_layers():
    small = shrink(DENSE | {"layer_types": list("aaaaab") * 4}, least_layers=4)
    assert small["layer_types"] == list("aaab")


def test_routing_keeps_its_choices_and_groups():
    small = shrink(DENSE | ROUTED)
    assert picked(small, "n_group", "topk_group", "num_experts_per_tok") == (8, 3, 6)
    assert picked(small, "n_routed_experts", "moe_intermediate_size") == (32, 128)


def test_the_samplers_top_k_is_not_a_number_of_experts():
    routed = DENSE | {"num_experts": 128, "num_experts_per_tok": 2, "top_k": 50}
    assert shrink(routed)["num_experts"] == 8


def test_latent_attention_keeps_its_ranks():
    small = shrink(DENSE | LATENT)
    assert picked(small, "kv_lora_rank", "q_lora_rank") == (512, 768)
    assert picked(small, "num_attention_heads", "num_key_value_heads") == (16, 16)


@pytest.mark.parametrize(("head_size", "key_heads"), [(256, 2), (128, 1)])
def test_a_linear_state_fits_a_short_block(head_size, key_heads):
    small = shrink(DENSE | LINEAR | {"head_dim": head_size})
    assert small["linear_num_value_heads"] == 2 * small["linear_num_key_heads"] == 2 * key_heads


def test_mambas_heads_fill_its_expanded_stream():
    small = shrink(DENSE | MAMBA)
    assert picked(small, "mamba_d_head", "mamba_d_state") == (64, 128)
    assert small["mamba_n_heads"] * 64 == small["mamba_expand"] * small["hidden_size"]


def test_a_short_prompt_reaches_each_edge():
    edges = {"sliding_window": 2048, "attention_chunk_size": 4096, "attn_logit_softcapping": 40.0}
    assert picked(shrink(DENSE | edges), *edges) == (80, 64, 10.0)
    assert shrink(DENSE | edges | {"use_sliding_window": False})["sliding_window"] == 2048


@pytest.mark.parametrize(("factor", "longest"), [(16, 65_536), (4, 5120), (2, 65_536)])
def test_scaled_rotary_frequencies_matter_early_and_the_context_still_fits(factor, longest):
    scaled = {"rope_scaling": YARN | {"factor": factor}, "max_position_embeddings": longest}
    small = shrink(DENSE | scaled)
    original = small["rope_scaling"]["original_max_position_embeddings"]
    assert original <= 2048
    assert min(original * factor, small["max_position_embeddings"]) >= 1024
    assert small["max_position_embeddings"] / original == longest / 4096


def test_special_tokens_stay_apart_and_below_the_ordinary_ones():
    small = shrink({"image_token_id": 80_001, "video_token_id": 7, "text_config": DENSE})
    text = small["text_config"]
    assert text["eos_token_id"] == [small["image_token_id"], text["bos_token_id"]]
    assert {small["video_token_id"], *text["eos_token_id"]} == {0, 1, 2}


def test_a_tower_is_tiny_and_fits_the_text_model():
    tower = shrink({"text_config": DENSE, "vision_config": TOWER})["vision_config"]
    assert tower == {"depth": 2, "hidden_size": 160, "num_heads": 2, "out_hidden_size": 256}


def test_the_differences_name_what_was_cut():
    config = DENSE | ROUTED
    said = differences(config, shrink(config))
    assert {"It has 2 layers of 24.", "It has 32 experts of 192."} <= set(said)
    assert not any("window" in sentence for sentence in said)


@pytest.mark.parametrize(
    "config",
    [
        [],
        {},
        DENSE | {"num_hidden_layers": 0},
        DENSE | {"hidden_size": "wide"},
        DENSE | {"num_key_value_heads": 7},
        DENSE | {"layer_types": list(map(str, range(24)))},
        DENSE | ROUTED | {"num_experts_per_tok": 100},
    ],
)
def test_a_config_that_cannot_shrink_is_refused(config):
    with pytest.raises(NotChecked):
        shrink(config)


def test_an_absurd_depth_never_reaches_the_class():
    with pytest.raises(NotChecked, match="num_hidden_layers"):
        shrink({"text_config": DENSE | {"num_hidden_layers": 10**9}}, pytest.fail)


def test_no_malformed_value_gives_a_traceback():
    whole = DENSE | ROUTED | LINEAR | MAMBA | {"rope_scaling": YARN, "vision_config": TOWER}
    whole |= {"text_config": None, "layer_types": ["a"] * 24, "sliding_window": 512}
    wrong = [None, True, -1, 0, 10**400, 0.5, float("nan"), float("inf"), "", "x", [], [[1]], {}]
    wrong += [{"a": []}]
    configs = [whole | {key: value} for key, value in itertools.product(whole, wrong)]
    configs += [whole | LATENT | {key: value} for key, value in itertools.product(whole, wrong)]
    for part in ("rope_scaling", "vision_config"):
        inner = itertools.product(whole[part], wrong)
        configs += [whole | {part: whole[part] | {key: value}} for key, value in inner]
    refused = 0
    for config in configs:
        try:
            differences(config, shrink(config))
        except NotChecked:
            refused += 1
    assert 0 < refused < len(configs)


@pytest.mark.parametrize("tensors", [2, 4, 8])
@pytest.mark.parametrize("kv_heads", [1, 2, 8])
@pytest.mark.parametrize("kind", [{}, ROUTED, LATENT, LINEAR, MAMBA, {"head_dim": None}])
def test_every_width_divides_among_the_ranks(kind, kv_heads, tensors):
    config = DENSE | {"num_key_value_heads": kv_heads} | kind
    config |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32} if kind is LINEAR else {}
    config = {name: value for name, value in config.items() if value is not None}
    small = shrink(config, shares=Shares(tensors, 8, slices_of_an_expert=tensors))
    for key in ("num_attention_heads", "linear_num_key_heads", "mamba_n_heads"):
        assert small.get(key, 0) % tensors == 0
    for key in ("intermediate_size", "moe_intermediate_size"):
        assert small.get(key, 0) % (128 * tensors) == 0
    kept = small["num_key_value_heads"]
    assert kept % tensors == 0 or tensors % kept == 0
    # Decode context parallelism needs ranks that share a KV head.
    assert (kept < tensors) == (config["num_key_value_heads"] < 8)


def test_experts_divide_among_their_holders_and_keep_their_width():
    small = shrink(DENSE | ROUTED | {"n_group": 1}, shares=Shares(holders_of_experts=6))
    assert picked(small, "n_routed_experts", "moe_intermediate_size") == (48, 128)
