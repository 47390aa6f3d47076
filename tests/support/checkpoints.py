"""The tensors of small checkpoints, named as each format's own exporter names them."""

import re

from engine_tests.families import FAMILIES
from pytest_vllm_guard.datatypes.model_configs import LLAMA, MLA, model

QWEN_MOE = model(
    "Qwen3MoeForCausalLM",
    "qwen3_moe",
    num_hidden_layers=1,
    head_dim=128,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=512,
)
GPT_OSS = FAMILIES["sinks"].config
EAGLE3 = FAMILIES["eagle3"].drafter
_PROJECTION = re.compile(r".*_proj(_with_mqa)?\.weight")
_SKIPPED = {"ignored_layers": ["model.layers.0.mlp.gate", "score"]}
_IGNORED = ["lm_head", "re:.*mlp.gate$"]


def _weights(shapes):
    return {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}


def _mlp(name, width, inner):
    up = [inner, width]
    return {f"{name}.gate_proj": up, f"{name}.up_proj": up, f"{name}.down_proj": up[::-1]}


def _layer(config, name, number, inputs=1):
    width, heads = config["hidden_size"], config["num_attention_heads"]
    if rank := config.get("kv_lora_rank"):
        query = config["q_lora_rank"]
        attention = {
            "q_a_proj": [query, width],
            "q_a_layernorm": [query],
            "q_b_proj": [heads * 192, query],
            "kv_a_proj_with_mqa": [rank + 64, width],
            "kv_a_layernorm": [rank],
            "kv_b_proj": [heads * 256, rank],
            "o_proj": [width, heads * 128],
        }
    else:
        head = config.get("head_dim", width // heads)
        keys = [config["num_key_value_heads"] * head, width * inputs]
        attention = {"q_proj": [heads * head, width * inputs], "k_proj": keys, "v_proj": keys}
        attention["o_proj"] = [width, heads * head]
        if config["model_type"].startswith("qwen3"):
            attention |= {"q_norm": [head], "k_norm": [head]}
    shapes = {f"{name}.self_attn.{each}": shape for each, shape in attention.items()}
    shapes |= {f"{name}.{each}_layernorm": [width] for each in ("input", "post_attention")}
    experts = config.get("num_experts") or config.get("n_routed_experts")
    if not experts or number < config.get("first_k_dense_replace", 0):
        return _weights(shapes | _mlp(f"{name}.mlp", width, config["intermediate_size"]))
    shapes[f"{name}.mlp.gate"] = [experts, width]
    for each in [f"experts.{n}" for n in range(experts)] + ["shared_experts"] * bool(rank):
        shapes |= _mlp(f"{name}.mlp.{each}", width, config["moe_intermediate_size"])
    bias = {f"{name}.mlp.gate.e_score_correction_bias": ("F32", [experts])} if rank else {}
    return _weights(shapes) | bias


def tensors_of(config):
    width, count = config["hidden_size"], config["num_hidden_layers"]
    table = [config["vocab_size"], width]
    tensors = _weights({"model.embed_tokens": table, "model.norm": [width]})
    if not config["tie_word_embeddings"]:
        tensors |= _weights({"lm_head": table})
    for number in range(count + config.get("num_nextn_predict_layers", 0)):
        tensors |= _layer(config, f"model.layers.{number}", number)
    if config is MLA:
        shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (width,))
        shapes |= {"eh_proj": [width, 2 * width], "embed_tokens": table, "shared_head.head": table}
        tensors |= _weights({f"model.layers.{count}.{name}": shapes[name] for name in shapes})
    return tensors


def eagle3_tensors():
    """Such a drafter has no embeddings of its own."""
    width, words = EAGLE3["hidden_size"], EAGLE3["draft_vocab_size"]
    shapes = {"fc": [width, 3 * width], "lm_head": [words, width]}
    shapes |= {"norm": [width], "midlayer.hidden_norm": [width]}
    return _weights(shapes) | _layer(EAGLE3, "midlayer", 0, inputs=2) | {"d2t": ("I64", [words])}


def gpt_oss_tensors():
    width, inner = GPT_OSS["hidden_size"], GPT_OSS["intermediate_size"]
    experts = GPT_OSS["num_local_experts"]
    tensors = {name: each for name, each in tensors_of(GPT_OSS).items() if ".mlp." not in name}
    for name, (_, shape) in list(tensors.items()):
        if _PROJECTION.match(name):
            tensors[name.replace(".weight", ".bias")] = "BF16", shape[:1]
    for layer in (f"model.layers.{n}" for n in range(GPT_OSS["num_hidden_layers"])):
        tensors[f"{layer}.self_attn.sinks"] = "BF16", [GPT_OSS["num_attention_heads"]]
        tensors[f"{layer}.mlp.router.weight"] = "BF16", [experts, width]
        tensors[f"{layer}.mlp.router.bias"] = "BF16", [experts]
        for name, rows, columns in (("gate_up", 2 * inner, width), ("down", width, inner)):
            stem = f"{layer}.mlp.experts.{name}_proj"
            tensors[f"{stem}_blocks"] = "U8", [experts, rows, columns // 32, 16]
            tensors[f"{stem}_scales"] = "U8", [experts, rows, columns // 32]
            tensors[f"{stem}_bias"] = "BF16", [experts, rows]
    return tensors


def _compressed(form, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "ignore": _IGNORED,
        "config_groups": {"all": group},
    }


_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_ONE = ("F32", [])
# Each format has its configuration, and the tensors for a projection of n rows and k columns.
FORMATS = {
    "fp8": (
        {"quant_method": "fp8", "activation_scheme": "static", **_SKIPPED},
        lambda n, k: {"weight": ("F8_E4M3", [n, k]), "weight_scale": _ONE, "input_scale": _ONE},
    ),
    "fp8_block": (
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        | _SKIPPED,
        lambda n, k: {
            "weight": ("F8_E4M3", [n, k]),
            "weight_scale_inv": ("F32", [-(-n // 128), k // 128]),
        },
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
        lambda n, k: {
            "qweight": ("I32", [k, n // 8]),
            "qzeros": ("I32", [k // 128, n // 8]),
            "scales": ("F16", [k // 128, n]),
        },
    ),
    # It has no g_idx, which some exporters leave out where the order is plain.
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
        lambda n, k: {
            "qweight": ("I32", [k // 8, n]),
            "qzeros": ("I32", [k // 128, n // 8]),
            "scales": ("F16", [k // 128, n]),
        },
    ),
    "nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*mlp.gate"]},
        lambda n, k: {
            "weight": ("U8", [n, k // 2]),
            "weight_scale": ("F8_E4M3", [n, k // 16]),
            "weight_scale_2": _ONE,
            "input_scale": _ONE,
        },
    ),
    "packed_int4": (
        _compressed(
            "pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
        ),
        lambda n, k: {
            "weight_packed": ("I32", [n, k // 8]),
            "weight_scale": ("BF16", [n, k // 128]),
            "weight_shape": ("I64", [2]),
        },
    ),
    "fp8_channel": (
        _compressed(
            "float-quantized",
            {"num_bits": 8, "type": "float", "strategy": "channel"},
            {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True},
        ),
        lambda n, k: {"weight": ("F8_E4M3", [n, k]), "weight_scale": ("BF16", [n, 1])},
    ),
    "nvfp4_weights_only": (
        _compressed("nvfp4-pack-quantized", _FP4),
        lambda n, k: {
            "weight_packed": ("U8", [n, k // 2]),
            "weight_scale": ("F8_E4M3", [n, k // 16]),
            "weight_global_scale": ("F32", [1]),
        },
    ),
}


def quantized(config, form, tensors=None):
    """Returns a configuration and its tensors."""
    settings, parts = FORMATS[form]
    found = {}
    for name, tensor in (tensors or tensors_of(config)).items():
        if _PROJECTION.match(name) and "eh_proj" not in name:
            stem = name.removesuffix("weight")
            found |= {stem + part: each for part, each in parts(*tensor[1]).items()}
        else:
            found[name] = tensor
    return config | {"quantization_config": settings}, found


def phi3():
    """Its checkpoint is fused, so one scale stands for q, k and v."""
    config = LLAMA | {"architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "pad_token_id": 0}
    tensors = tensors_of(config)
    for name in [name for name in tensors if re.search(r"\.(k|v|up)_proj", name)]:
        first = re.sub(r"\.[kv]_proj", ".q_proj", name).replace(".up_proj", ".gate_proj")
        (rows, columns), more = tensors[first][1], tensors.pop(name)[1][0]
        tensors[first] = "BF16", [rows + more, columns]
    return config, {
        name.replace("q_proj", "qkv_proj").replace("gate_proj", "gate_up_proj"): each
        for name, each in tensors.items()
    }
