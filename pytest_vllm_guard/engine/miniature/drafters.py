"""Weights for drafters, which transformers does not write.

Each drafter passes its token's embedding, with a little noise, to the target's own final norm
and head. So a draft is accepted where that token alone decides the next, and seldom elsewhere.
"""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.formats import quantise
from pytest_vllm_guard.formats.encoding import drawn
from pytest_vllm_guard.formats.streams import has_streams

Config = dict[str, Any]
Tensors = dict[str, torch.Tensor]

_EMBEDDING_GAIN = 8.0
_NOISE = 0.1
_SHARPNESS = 3.0**0.5
_AUXILIARY_LAYERS = 3
_AUXILIARY_KEY = "eagle_aux_hidden_state_layer_ids"
_EXTRA_LAYER_TYPES = ("deepseek_v3", "glm4_moe", "glm_moe_dsa", "kimi_k2")
_MTP_MODULE_TYPES = ("qwen3_next", "qwen3_5")


@dataclass(frozen=True)
class _Ends:
    """What a model has before its first layer and after its last."""

    stem: str
    embedding: torch.Tensor
    norm: torch.Tensor
    head: torch.Tensor
    neutral_norm: float
    """Some models multiply by a norm's weight, and others by that weight plus one."""

    @classmethod
    def of(cls, tensors: Tensors) -> _Ends:
        table = "embed_tokens.weight"
        stems = [name.removesuffix(table) for name in tensors if name.endswith(table)]
        stem = next((stem for stem in stems if f"{stem}norm.weight" in tensors), None)
        if stem is None:
            raise NotChecked(
                "The miniature cannot make a drafter for a model with no embed_tokens and norm."
            )
        embedding = tensors[stem + table]
        heads = [each for name, each in tensors.items() if name.endswith("lm_head.weight")]
        norm = tensors[f"{stem}norm.weight"]
        inner = tensors.get(f"{stem}layers.0.post_attention_layernorm.weight", norm)
        neutral = float(inner.float().mean() > 0.5)
        return cls(stem, embedding, norm, heads[0] if heads else embedding, neutral)

    @property
    def gains(self) -> torch.Tensor:
        return self.norm.float() + 1 - self.neutral_norm

    @property
    def size(self) -> float:
        return float(self.embedding.float().square().mean().sqrt())


def _mixing(name: str, rows: int, columns: int, gain: float = 1.0) -> torch.Tensor:
    """Returns a seeded matrix that multiplies an input's size by about `gain`."""
    return (drawn(name, (rows, columns)) - 0.5) * gain * (12 / columns) ** 0.5


def _stored(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    return {
        name: each.to(dtype if each.is_floating_point() else each.dtype, copy=True).contiguous()
        for name, each in tensors.items()
    }


def _last_attention_layer(tensors: Tensors, stem: str) -> Tensors:
    pattern = re.compile(rf"{re.escape(stem)}layers\.(\d+)\.self_attn\.")
    number = max(int(found[1]) for name in tensors if (found := pattern.match(name)))
    prefix = f"{stem}layers.{number}."
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def _mtp_of_streams(tensors: Tensors, config: Config) -> Tensors:
    """Its layer attends only to a window. It shares the target's embedding and head."""
    prefix, norm = f"model.layers.{config['num_hidden_layers'] - 1}.", tensors["model.norm.weight"]
    own = {
        name.removeprefix(prefix).removeprefix("model."): each
        for name, each in tensors.items()
        if name.startswith((prefix, "model.hc_head")) and not re.search("compressor|indexer", name)
    }
    width, neutral = len(norm), torch.ones(len(norm))
    ends = {
        "enorm": neutral,
        "hnorm": neutral,
        "norm": norm,
        "e_proj": torch.eye(width) * _EMBEDDING_GAIN,
    }
    ends["h_proj"] = _mixing("mtp", width, width, _NOISE * _EMBEDDING_GAIN)
    own |= _stored({f"{name}.weight": each for name, each in ends.items()}, norm.dtype)
    numbers = range(config.get("num_nextn_predict_layers") or 1)
    return {f"mtp.{number}.{name}": own[name].clone() for number in numbers for name in own}


def with_mtp(tensors: Tensors, config: Config) -> Tensors:
    """Returns a target's unquantised tensors, and those of its own MTP layers."""
    text = config.get("text_config") or config
    model_type = text.get("model_type") or config["model_type"]
    if has_streams(tensors):
        return tensors | _mtp_of_streams(tensors, text)
    if not model_type.startswith(_EXTRA_LAYER_TYPES + _MTP_MODULE_TYPES):
        raise NotChecked(f"The miniature cannot make the MTP layers of {model_type}.")
    ends = _Ends.of(tensors)
    width, layer = len(ends.norm), _last_attention_layer(tensors, ends.stem)
    neutral = torch.full((width,), ends.neutral_norm)
    halves = torch.eye(width), _mixing("mtp", width, width, _NOISE)
    joining = torch.cat(halves, 1) * _EMBEDDING_GAIN * max(ends.size, 1.0)
    if model_type.startswith(_MTP_MODULE_TYPES):
        prefix, first = "mtp.layers", 0
        own = {"fc": joining, "norm": ends.norm}
        own |= {"pre_fc_norm_embedding": neutral, "pre_fc_norm_hidden": neutral}
        added = _stored({f"mtp.{name}.weight": own[name] for name in own}, ends.embedding.dtype)
    else:
        prefix, first, added = f"{ends.stem}layers", text["num_hidden_layers"], {}
        own = {"eh_proj": joining, "enorm": neutral, "hnorm": neutral}
        own |= {"embed_tokens": ends.embedding}
        own |= {"shared_head.norm": ends.norm, "shared_head.head": ends.head}
        layer |= _stored({f"{name}.weight": own[name] for name in own}, ends.embedding.dtype)
    count = text.get("mtp_num_hidden_layers") or text.get("num_nextn_predict_layers") or 1
    for number in range(first, first + count):
        added |= {f"{prefix}.{number}.{name}": each.clone() for name, each in layer.items()}
    return tensors | added


def _shrink_eagle(layers: Config, target: Config, ends: _Ends) -> None:
    """The head size stays, and the query heads of a group as far as the width allows."""
    words, width = ends.embedding.shape
    heads = layers["num_attention_heads"]
    group = heads // (layers.get("num_key_value_heads") or heads)
    head_size = layers.get("head_dim") or layers["hidden_size"] // heads
    # Real drafters have their target's KV heads, so that their pages are of one size.
    least = max(-(-width // (2 * head_size)), target.get("num_key_value_heads") or 1)
    # Llama's configuration wants a width that is a multiple of the number of heads.
    kv_heads = next(count for count in range(least, width + 1) if width % count == 0)
    group = max(size for size in range(1, group + 1) if width % (size * kv_heads) == 0)
    layers.update(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width,
        head_dim=head_size,
        num_attention_heads=group * kv_heads,
        num_key_value_heads=kv_heads,
    )
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        layers[key] = target.get(key)


def _quiet_layer(name: str, layers: Config, inputs: int, size: float) -> Tensors:
    """Returns a Llama layer that adds about `size` to its input."""
    width, head_size = layers["hidden_size"], layers["head_dim"]
    queries, keys = (layers[f"num_{kind}_heads"] * head_size for kind in ("attention", "key_value"))
    shapes = {
        "self_attn.q_proj": (queries, inputs, 1.0),
        "self_attn.k_proj": (keys, inputs, 1.0),
        "self_attn.v_proj": (keys, inputs, 1.0),
        "self_attn.o_proj": (width, queries, size),
        "mlp.gate_proj": (width, width, 1.0),
        "mlp.up_proj": (width, width, 1.0),
        "mlp.down_proj": (width, width, size),
    }
    layer = {f"{part}.weight": _mixing(f"{name}.{part}", *shapes[part]) for part in shapes}
    for part, (rows, _, _) in shapes.items():
        if layers.get("attention_bias" if part.startswith("self_attn") else "mlp_bias"):
            layer[f"{part}.bias"] = _mixing(f"{name}.{part}.bias", 1, rows, size)[0]
    for norm in ("input_layernorm", "post_attention_layernorm"):
        layer[f"{norm}.weight"] = torch.ones(width)
    if layers.get("model_type") == "qwen3":
        for norm in ("q_norm", "k_norm"):
            layer[f"self_attn.{norm}.weight"] = torch.full((head_size,), _SHARPNESS)
    return {f"{name}.{part}": each for part, each in layer.items()}


def _eagle(layers: Config, ends: _Ends) -> Tensors:
    """It has no norm before the head, and none before its first attention."""
    width = layers["hidden_size"]
    passing = torch.diag(ends.gains / ends.size)
    tensors = {
        "embed_tokens.weight": ends.embedding,
        "fc.weight": torch.cat([passing, _mixing("fc", width, width, _NOISE)], 1),
    }
    for number in range(layers["num_hidden_layers"]):
        tensors |= _quiet_layer(f"layers.{number}", layers, width, _NOISE)
    del tensors["layers.0.input_layernorm.weight"]
    return tensors


def _attention_that_copies(layers: Config, passed: torch.Tensor, cancel: bool) -> Tensors:
    """EAGLE3 sees a token only through attention, so each token attends to itself.

    The values are some channels of its embedding. From the second draft on, the residual holds
    those of the token before, which the values must then `cancel`.
    """
    width, head_size = layers["hidden_size"], layers["head_dim"]
    kv_heads = layers["num_key_value_heads"]
    group = layers["num_attention_heads"] // kv_heads
    keys = _mixing("keys", kv_heads * head_size, width, _SHARPNESS)
    keys = torch.cat([keys, _mixing("hidden keys", len(keys), width, _NOISE)], 1)
    picked = torch.zeros(len(keys), width)
    picked[torch.arange(len(passed)), passed] = 1.0
    share = (len(passed) / width) ** 0.5

    def for_each_query(by_kv_head: torch.Tensor) -> torch.Tensor:
        return by_kv_head.unflatten(0, (kv_heads, -1)).repeat_interleave(group, 0).flatten(0, 1)

    return {
        "q_proj": for_each_query(keys),
        "k_proj": keys,
        "v_proj": torch.cat([picked, -share * cancel * picked], 1),
        "o_proj": for_each_query(picked).T * _EMBEDDING_GAIN / group,
    }


def _eagle3(config: Config, layers: Config, ends: _Ends) -> Tensors:
    words, width = ends.embedding.shape
    speculators = config is not layers
    options = {"norm_before_residual": speculators} | config | (config.get("eagle_config") or {})
    count = layers["num_hidden_layers"]
    first = "layers.0" if speculators or count > 1 else "midlayer"
    tensors = _quiet_layer(first, layers, 2 * width, _NOISE)
    for number in range(1, count):
        tensors |= _quiet_layer(f"layers.{number}", layers, width, _NOISE)
    room = min(layers["num_key_value_heads"] * layers["head_dim"], width * 7 // 8)
    passed = drawn("channels", (width,)).argsort(stable=True)[:room]
    cancel = not (options["norm_before_residual"] or options.get("norm_output"))
    for part, weight in _attention_that_copies(layers, passed, cancel).items():
        tensors[f"{first}.self_attn.{part}.weight"] = weight
    tensors[f"{first}.hidden_norm.weight"] = torch.ones(width)
    tensors["norm.weight"] = ends.gains
    if options.get("use_aux_hidden_state", True):
        tensors["fc.weight"] = _mixing("fc", width, _AUXILIARY_LAYERS * width, _NOISE)
        tensors["fc.weight"][passed] = 0.0
    if options.get("norm_before_fc"):
        tensors["input_norm.weight"] = torch.ones(_AUXILIARY_LAYERS * width)
    if options.get("fc_norm"):
        tensors |= {f"fc_norm.{n}.weight": torch.ones(width) for n in range(_AUXILIARY_LAYERS)}
    if speculators:
        tensors["embed_tokens.weight"] = ends.embedding
    known = drawn("words", (words,)).argsort(stable=True)[: config.get("draft_vocab_size") or words]
    known = known.sort().values
    if len(known) < words:
        tensors["d2t"] = known - torch.arange(len(known))
        tensors["t2d"] = torch.isin(torch.arange(words), known)
    return tensors | {"lm_head.weight": ends.head[known]}


def _name_auxiliary_layers(config: Config, depth: int) -> None:
    """vLLM's default names one layer twice in so shallow a target.

    Older releases cannot take the first layer's input or the last one's output, so a target
    needs four layers there.
    """
    if depth < _AUXILIARY_LAYERS - 1:
        raise NotChecked("The miniature has too few layers for an EAGLE3 drafter.")
    last = depth - 1 if depth > _AUXILIARY_LAYERS else depth
    config[_AUXILIARY_KEY] = list(range(last + 1 - _AUXILIARY_LAYERS, last + 1))
    for holder in (config, config.get("eagle_config") or {}):
        holder.update(
            dict.fromkeys({_AUXILIARY_KEY, "layer_ids"} & {*holder}, config[_AUXILIARY_KEY])
        )
    if "num_aux_hidden_states" in config:
        config["num_aux_hidden_states"] = _AUXILIARY_LAYERS


def eagle(
    method: str, drafter_config: Config, target_config: Config, target_tensors: Tensors
) -> tuple[Config, Tensors]:
    """Returns a drafter's small configuration, and its tensors in its own format."""
    config, target = copy.deepcopy(drafter_config), target_config.get("text_config", target_config)
    layers = config.get("transformer_layer_config", config)
    kind = layers.get("model_type", "llama")
    if (method, kind) not in (("eagle", "llama"), ("eagle3", "llama"), ("eagle3", "qwen3")):
        raise NotChecked(f"The miniature cannot make a drafter of the type {kind} for {method}.")
    if missing := {"hidden_size", "num_attention_heads", "num_hidden_layers"} - {*layers}:
        raise NotChecked(f"The drafter's configuration has no {min(missing)}.")
    ends, full_vocabulary = _Ends.of(target_tensors), layers.get("vocab_size")
    _shrink_eagle(layers, target, ends)
    if own_vocabulary := config.get("draft_vocab_size"):
        words = layers["vocab_size"]
        config["draft_vocab_size"] = words if own_vocabulary == full_vocabulary else words * 3 // 4
    if config.get("target_hidden_size"):
        config["target_hidden_size"] = layers["hidden_size"]
    if method == "eagle3":
        _name_auxiliary_layers(config, target["num_hidden_layers"])
    tensors = _eagle3(config, layers, ends) if method == "eagle3" else _eagle(layers, ends)
    return config, quantise(_stored(tensors, ends.embedding.dtype), config).tensors
