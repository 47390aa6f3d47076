"""Cuts the widths of a model's config: its heads, its stream, its experts and its states."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature.depth import Config

WIDTHS = ("hidden_size", "n_embd", "n_embed", "d_model")
HEADS = ("num_attention_heads", "n_head", "n_heads", "attention_heads", "num_heads")
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "num_query_groups")
EXPERTS = re.compile(r"^(moe_)?(num|n)_(local_|routed_)?experts$")

_WIDTH, _WIDEST = 256, 2048
_EXPERT_WIDTH, _MOST_EXPERTS = 128, 64
_LATENT_HEADS = 16
_STATE_IN_TOKENS = 136
"""vLLM makes a block of keys and values as large as a recurrent layer's state."""

_CHOSEN = re.compile(r"experts_per_tok|^moe_(top_?)?k$|^top_k_experts$")
_SHARED = re.compile(r"^(moe_)?(num|n)_shared_experts?$")
_GROUPS = re.compile(r"^n_group$|^num_expert_groups?$")
INNER = re.compile(r"intermediate_size|ffn_(hidden_size|dim)$|^n_inner$|^d_ff$|_ff_dim$")
_OTHER_HEADS = re.compile(r"num_(\w+_)?(attention|key_value)_heads(_per_layer)?$|^o_groups$")
_FOLLOWS_WIDTH = re.compile(r"(hidden_size|embed(_proj)?_dim|embedding_size)$")
_RANK = re.compile(r"(q|o)_lora_rank$")


class Shares(NamedTuple):
    """This says among how many ranks the miniature's widths must divide."""

    tensors: int = 1
    tensors_at_full_size: int = 1
    slices_of_an_expert: int = 1
    holders_of_experts: int = 1
    stages: int = 1


WHOLE = Shares()


def size_of(config: Config, keys: tuple[str, ...]) -> int | None:
    key = next((key for key in keys if config.get(key) is not None), None)
    if key and (type(config[key]) is not int or not 0 < config[key] < 2**24):
        raise NotChecked(f"The model's config gives {config[key]!r:.40} as its {key}.")
    return config[key] if key else None


def count_of(config: Config, pattern: re.Pattern[str]) -> int:
    return max((v for k, v in config.items() if pattern.search(k) and type(v) is int), default=0)


def narrowed(config: Config, whole_heads: bool, shares: Shares = WHOLE) -> Config:
    """A model whose config has the key `head_dim` may have more heads than its stream holds.

    With `whole_heads`, the stream's width is still a multiple of their number.
    """
    width = size_of(config, WIDTHS)
    if not width:
        raise NotChecked("The model's config gives no hidden size.")
    small = config | _attention(config, width, shares)
    if whole_heads and "head_dim" in config:
        step = math.lcm(128, size_of(small, HEADS) or 1)
        small |= _set(config, WIDTHS, step * math.ceil(_WIDTH / step))
    new_width = size_of(small, WIDTHS) or _WIDTH
    small |= _experts(config, shares.holders_of_experts) | _inner_widths(config, shares)
    small |= _linear_attention(small, shares.tensors) | _mamba(small, new_width, shares.tensors)
    for key, value in config.items():
        follows = _FOLLOWS_WIDTH.search(key) and key not in WIDTHS and not INNER.search(key)
        follows = follows or key == _fourfold(config, width)
        if follows and type(value) is int and value % width == 0:
            small[key] = value // width * new_width
    return small


def _fourfold(config: Config, width: int) -> str | None:
    """A class makes this inner width four times the stream's, and vLLM may never read it."""
    return "ffn_hidden_size" if config.get("ffn_hidden_size") == 4 * width else None


def _set(config: Config, keys: tuple[str, ...], value: int) -> Config:
    return {key: value for key in keys if type(config.get(key)) is int}


def _attention(config: Config, width: int, shares: Shares) -> Config:
    heads = size_of(config, HEADS[:-1])
    if not heads:
        return _set(config, WIDTHS, _WIDTH)
    if config.get("kv_lora_rank") or config.get("q_lora_rank"):
        return _latent_attention(config, heads, shares)
    shared = size_of(config, KV_HEADS) or heads
    if heads % shared or not (size := size_of(config, ("head_dim",)) or width // heads):
        raise NotChecked(
            f"The model's {heads} heads do not fit its {shared} KV heads and its width of {width}."
        )
    # Layers with fewer KV heads keep their own ratio too.
    fewest = min(_counts_of_heads(config), default=shared)
    group, kept = heads // shared, min(shared, max(2, shared // fewest))
    # Where several ranks hold one KV head at full size, they do so here, and share its group.
    holders = min(shares.tensors, max(1, shares.tensors_at_full_size // shared))
    step = max(1, shares.tensors // holders)
    kept, most = (step, step) if holders > 1 else (min(shared, math.lcm(kept, step)), shared)
    if "head_dim" in config:
        group = min(group, 64)
        sizes = _set(config, WIDTHS, _WIDTH) | {"head_dim": size}
    else:
        widest = _WIDEST // 2 if _fourfold(config, width) else _WIDEST
        group = max(1, min(group, widest // size // step) // holders) * holders
        counts = [n for n in range(kept, most + 1, step) if n * group * size <= widest] or [step]
        even = [n for n in counts if n * group * size >= _WIDTH and n * group * size % 128 == 0]
        kept = (even or counts[-1:])[0]
        sizes = _set(config, WIDTHS, kept * group * size)
    sizes |= _set(config, HEADS[:-1], kept * group) | _set(config, KV_HEADS, kept)

    return _in_proportion(config, kept, shared) | sizes


def _counts_of_heads(config: Config) -> Iterator[int]:
    for key, value in config.items():
        if isinstance(value, dict) and (key.isdecimal() or "layer" in key):
            yield from _counts_of_heads(value)
        elif _OTHER_HEADS.search(key) and type(value) is int and value > 0:
            yield value


def _in_proportion(config: Config, kept: int, of: int) -> Config:
    """Cuts the heads that some layers have in place of the model's usual ones."""

    def cut(key: str, value: Any) -> Any:
        if isinstance(value, dict) and (key.isdecimal() or "layer" in key):
            return _in_proportion(value, kept, of)
        if not _OTHER_HEADS.search(key):
            return value
        if isinstance(value, list):
            return [cut(key, item) for item in value]
        return max(1, value * kept // of) if type(value) is int else value

    return {key: cut(key, value) for key, value in config.items()}


def _latent_attention(config: Config, heads: int, shares: Shares) -> Config:
    of_a_rank = min(max(1, heads // shares.tensors_at_full_size), _LATENT_HEADS)
    kept = of_a_rank * shares.tensors
    sizes = _in_proportion(config, kept, heads) | _set(config, HEADS[:-1], kept)
    if config.get("index_topk") or kept > 2 * _LATENT_HEADS:
        # Many heads, such as an indexer's, multiply these ranks, which no attention kernel sees.
        sizes |= {
            k: min(v, _WIDTH) for k, v in config.items() if _RANK.search(k) and type(v) is int
        }
    return sizes | _set(config, WIDTHS, _WIDTH)


def _experts(config: Config, holders: int) -> Config:
    """Some experts are always left out, and a group has enough for its two best to be a choice."""
    experts = count_of(config, EXPERTS)
    if experts <= 0:
        return {}
    groups, chosen = max(count_of(config, _GROUPS), 1), count_of(config, _CHOSEN)
    least = max(8, 4 * groups, chosen * 3 // 2, 2 * holders)
    kept = min(experts, math.lcm(holders, groups * 2 ** math.ceil(math.log2(least / groups))))
    if kept > _MOST_EXPERTS:
        raise NotChecked(
            f"The model's routing needs {kept:,} experts, and a miniature has at most "
            f"{_MOST_EXPERTS}."
        )
    sizes = {k: kept for k, v in config.items() if EXPERTS.search(k) and type(v) is int and v}
    if type(idle := config.get("zero_expert_num")) is int:
        sizes["zero_expert_num"] = idle * kept // experts
    return sizes


def _inner_widths(config: Config, shares: Shares) -> Config:
    """Each rank's slice is a whole number of a quantisation's blocks."""
    inner = [key for key in config if INNER.search(key)]
    own = [k for k in inner if re.search(r"moe|expert", k) and "shared" not in k and config[k]]
    if not own and count_of(config, EXPERTS):
        own = ["intermediate_size"]
    # A shared expert is sliced as a dense layer is, and may take its width from the others.
    slices = math.lcm(
        shares.slices_of_an_expert, shares.tensors if count_of(config, _SHARED) else 1
    )
    dense = shares.tensors * (3 if shares.tensors <= 2 else 1)

    def cut(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [cut(key, item) for item in value]
        if type(value) is not int or value <= 0:
            return value
        blocks = slices if key in own else shares.tensors if "shared_expert" in key else dense
        return blocks * _EXPERT_WIDTH

    return {key: cut(key, config[key]) for key in inner}


def _bytes_for_a_token(config: Config) -> int:
    heads = size_of(config, HEADS) or 1
    size = size_of(config, ("head_dim",)) or (size_of(config, WIDTHS) or _WIDTH) // heads
    return 4 * (size_of(config, KV_HEADS) or heads) * size


def _linear_attention(config: Config, ranks: int) -> Config:
    keys = size_of(config, ("linear_num_key_heads",))
    values = size_of(config, ("linear_num_value_heads",))
    if not keys or not values:
        return _set(config, ("linear_num_heads",), max(2, ranks))
    group = max(1, values // keys)
    state = 4 * group
    for key in ("linear_key_head_dim", "linear_value_head_dim"):
        state *= size_of(config, (key,)) or 128
    fits = 2 * state <= _STATE_IN_TOKENS * _bytes_for_a_token(config)
    kept = min(keys, math.lcm(2 if fits else 1, ranks))
    return {"linear_num_key_heads": kept, "linear_num_value_heads": kept * group}


def _mamba(config: Config, width: int, tensors: int) -> Config:
    """The heads together are as wide as the stream times the expansion."""
    expansions = ("mamba_expand", "expand")
    counts = ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
    sizes: tuple[str, ...] = ("mamba_d_head", "mamba_head_dim", "mamba_headdim")
    groups = ("mamba_n_groups", "mamba_ngroups", "n_groups")
    ranks = _set(config, ("mamba_dt_rank", "time_step_rank"), 16)
    expansion = size_of(config, expansions)
    if not expansion:
        return ranks
    if not size_of(config, counts):
        return ranks | (
            _set(config, ("intermediate_size",), expansion * width) if "expand" in config else {}
        )
    attends = size_of(config, HEADS[:-1])
    sizes += () if attends else ("head_dim",)
    size = next((config[key] for key in sizes if type(config.get(key)) is int), 0)
    size = size if size > 0 and width % (2 * size) == 0 else math.gcd(width, 64)
    state = size_of(config, ("mamba_d_state", "ssm_state_size", "state_size")) or 128
    if attends and 2 * state * expansion * width > _STATE_IN_TOKENS * _bytes_for_a_token(config):
        expansion = 1
    size = math.gcd(size, expansion * width // tensors)
    return (
        ranks
        | _set(config, expansions, expansion)
        | _set(config, sizes, size)
        | _set(config, counts, expansion * width // size)
        | _set(config, groups, min(size_of(config, groups) or 1, max(2, tensors)))
        | _set(config, ("mamba_d_ssm",), expansion * width)
    )
