"""Makes a miniature's config from a model's own, by rules over its keys and their values."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from typing import Any

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import depth, towers, widths
from pytest_vllm_guard.engine.miniature.depth import Config

Complete = Callable[[Config], Config]
"""Returns a config with all that its class adds to it. It may raise NotChecked."""

VOCABULARY = 1024
FIRST_ORDINARY_TOKEN = 16
CONTEXT = 1024

_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "model_max_length")
_ORIGINAL = "original_max_position_embeddings"
_EDGES = {
    r"^sliding_window(_size)?$": 80,  # It must be longer than a block, which may have 64 tokens.
    r"^(attention_|mamba_)?chunk_size$": 64,
    r"^attn_logit_softcapping$": 10.0,
    r"^final_logit_softcapping$": 15.0,
}
"""A short prompt with ordinary numbers must reach each of these. `floor_scale` is left out, since
vLLM chooses to ignore it in a short context."""
_SPECIAL_TOKEN = re.compile(r"_token_(id|ids|index)$")
_FURTHER = re.compile(r"^num_nextn_predict_layers$")
_COUNT = re.compile(r"^(\w+_)?(n|num)_\w*layers?$|^depth$|^num_labels$")
_OF_GENERATION = ("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids")


def shrink(
    config: Config,
    complete: Complete = dict,
    least_layers: int = 2,
    shares: widths.Shares = widths.WHOLE,
) -> Config:
    """The result spells its keys as `config` does.

    With `complete`, the rules also see the class's defaults, and those that must change are added.
    """
    _refuse_absurd(config)
    whole = _with_defaults(config, complete(config))
    for whole_heads in (False, True):
        wanted = _cut(whole, least_layers, whole_heads, shares)
        small = _only_keys_of(config, wanted)
        # A class may refuse some sizes until its defaults have been cut to match.
        small = _with_corrections(small, whole, wanted, _accepted(small, complete) or whole)
        if _accepted(small, complete):
            break
    return small


def original_layers(config: Config, complete: Complete = dict, least_layers: int = 2) -> list[int]:
    """Returns the number that each layer had, and then those of the layers that predict further."""
    text = text_of(_with_defaults(config, complete(config)))
    further = range(depth.depth_of(text), depth.depth_of(text) + widths.count_of(text, _FURTHER))
    return [*depth.kept_layers(text, least_layers), *further]


def special_tokens(config: Config, complete: Complete = dict) -> list[tuple[str, int, int]]:
    """Returns each key that names a token, with the id that it has and the one that it gets."""
    whole = _with_defaults(config, complete(config))
    numbers: dict[int, int] = {}
    _with_special_tokens(whole, numbers)
    parts = [whole, *(value for key, value in whole.items() if _is_part(key, value))]
    return [
        (key, token, numbers[token])
        for part in parts
        for key, value in sorted(part.items())
        if _SPECIAL_TOKEN.search(key)
        for token in (value if isinstance(value, list) else [value])
        if type(token) is int and token in numbers
    ]


def differences(config: Config, small: Config, complete: Complete = dict) -> list[str]:
    """Says in short sentences what was cut."""
    old, new = (text_of(_with_defaults(each, complete(each))) for each in (config, small))
    measures: dict[str, Callable[[Config], Any]] = {
        "It has {} layers of {}.": depth.depth_of,
        "Its hidden size is {}, not {}.": lambda text: widths.size_of(text, widths.WIDTHS),
        "It has {} attention heads of {}.": lambda text: widths.size_of(text, widths.HEADS),
        "It has {} experts of {}.": lambda text: widths.count_of(text, widths.EXPERTS),
        "Its vocabulary has {} tokens of {}.": lambda text: text.get("vocab_size"),
        "Its window is {} tokens, not {}.": lambda text: text.get("sliding_window"),
        "Its chunks are {} tokens, not {}.": lambda text: text.get("attention_chunk_size"),
    }
    sentences = [
        sentence.format(f"{measure(new):,}", f"{measure(old):,}")
        for sentence, measure in measures.items()
        if measure(old) != measure(new) and type(measure(old)) is type(measure(new)) is int
    ]
    if new.get("index_topk"):
        # A near tie between tokens cannot be ruled out, as one between experts can.
        sentences.append("Its contexts are too short for its indexer to leave a token out.")
    return sentences


def text_of(config: Config) -> Config:
    text = config.get("text_config")
    return text if isinstance(text, dict) else config


def _refuse_absurd(config: object, nesting: int = 0) -> None:
    """A config's class makes lists that are as long as some of its counts."""
    if not isinstance(config, dict) or nesting > 16:
        raise NotChecked("The model's config is not a JSON object of the usual kind.")
    for key, value in config.items():
        if isinstance(value, dict):
            _refuse_absurd(value, nesting + 1)
        elif type(value) is int and abs(value) > (depth.DEEPEST if _COUNT.search(key) else 2**128):
            raise NotChecked(f"The model's config gives {value!r:.40} as its {key}.")


def _accepted(config: Config, complete: Complete) -> Config | None:
    try:
        return _with_defaults(config, complete(config))
    except NotChecked:
        return None


def _is_part(key: str, value: object) -> bool:
    return isinstance(value, dict) and (key == "text_config" or bool(towers.NAME.search(key)))


def _with_defaults(config: Config, completed: Config) -> Config:
    if "text_config" not in config and "hidden_size" in config:
        # The class nests what an older config has at its top.
        completed = {k: v for k, v in completed.items() if k != "text_config"} | text_of(completed)
    whole = completed | config
    for key, value in config.items():
        if _is_part(key, value) and isinstance(completed.get(key), dict):
            whole[key] = _with_defaults(value, completed[key])
        elif value is None or value == []:
            whole[key] = completed.get(key, value)
    return whole


def _only_keys_of(config: Config, wanted: Config) -> Config:
    small = {}
    for key, value in config.items():
        if _is_part(key, value):
            small[key] = _only_keys_of(value, wanted[key])
        else:
            small[key] = value if value is None or value == [] else wanted[key]
    return small


def _with_corrections(small: Config, whole: Config, wanted: Config, implied: Config) -> Config:
    """Adds what the rules changed, where the class would not come to it by itself."""
    small = dict(small)
    for key, value in wanted.items():
        if _is_part(key, value) and key in small:
            small[key] = _with_corrections(
                small[key] or {}, whole[key], value, implied.get(key) or {}
            )
        elif key == "rope_parameters" and small.get("rope_scaling"):
            continue
        elif (key == "head_dim" and not wanted.get("kv_lora_rank")) or value not in (
            whole.get(key),
            implied.get(key),
        ):
            small[key] = value
    return small


def _cut(whole: Config, least_layers: int, whole_heads: bool, shares: widths.Shares) -> Config:
    text = text_of(whole)
    small_text = _cut_text(text, least_layers, whole_heads, shares)
    old, new = (widths.size_of(each, widths.WIDTHS) or 0 for each in (text, small_text))
    small = small_text
    if text is not whole:
        small = _with_small_vocabulary(whole) | {"text_config": small_text}
        small |= {key: new for key in widths.WIDTHS if whole.get(key) == old}
    for key, value in whole.items():
        if key != "text_config" and _is_part(key, value):
            small[key] = towers.narrowed(value, old, new, shares.tensors)
    if vision := towers.vision_of(whole):
        small = towers.following(small, towers.divisor_of(vision))
    return _with_special_tokens(small, {})


def _cut_text(text: Config, least_layers: int, whole_heads: bool, shares: widths.Shares) -> Config:
    if text.get("is_encoder_decoder"):  # its config is a tower's, with a decoder's keys too
        unset = dict.fromkeys(_OF_GENERATION & text.keys())
        return (
            _with_small_vocabulary(towers.narrowed(towers.briefer(text), 0, 0, shares.tensors))
            | unset
        )
    shallow = depth.with_layers(text, depth.kept_layers(text, least_layers))
    small = widths.narrowed(shallow, whole_heads, shares)
    for key, value in text.items():
        edge = next((edge for name, edge in _EDGES.items() if re.search(name, key)), None)
        unused = "window" in key and text.get("use_sliding_window") is False
        is_fixed = "window" in key and "compress_ratios" in text  # FlashMLA takes whole tiles
        if edge and type(value) in (int, float) and not (unused or is_fixed):
            small[key] = min(value, edge)
    return _with_few_positions(_with_small_vocabulary(small))


def _with_small_vocabulary(config: Config) -> Config:
    sizes = [k for k, v in config.items() if "vocab_size" in k and type(v) is int and v > 0]
    return config | dict.fromkeys(sizes, VOCABULARY)


def _with_special_tokens(config: Config, numbers: dict[int, int]) -> Config:
    """Special tokens get the first few ids, which prompts avoid. Equal ids stay equal."""

    def renumbered(token: Any) -> Any:
        if isinstance(token, list):
            return [renumbered(item) for item in token]
        if type(token) is not int or token < 0:
            return token
        return numbers.setdefault(token, min(len(numbers), FIRST_ORDINARY_TOKEN - 1))

    small = dict(config)
    for key, value in sorted(config.items()):
        if _SPECIAL_TOKEN.search(key):
            small[key] = renumbered(value)
        elif _is_part(key, value):
            small[key] = _with_special_tokens(value, numbers)
    return small


def _with_few_positions(config: Config) -> Config:
    """Scaled rotary frequencies depend on the original context, so that it is cut the most.

    Both contexts are divided by one number, since some code takes their ratio for the factor.
    """
    small: Config = json.loads(json.dumps(config))
    longest = widths.size_of(config, _POSITIONS) or 2 * CONTEXT
    ropes = [
        small[k] for k in ("rope_scaling", "rope_parameters") if isinstance(small.get(k), dict)
    ]
    ropes += [inner for rope in ropes for inner in rope.values() if isinstance(inner, dict)]
    kinds = {str(rope.get("rope_type") or rope.get("type")) for rope in ropes}
    if kinds & {"longrope", "su", "dynamic"}:
        # Past the original context, vLLM and transformers differ by design.
        return small
    room = longest / (2 * CONTEXT)
    for rope in ropes:
        if original := widths.size_of(rope, (_ORIGINAL,)):
            factor = rope.get("factor")
            reach = original * factor if type(factor) in (int, float) and factor > 0 else longest
            room = min(room, original / 128, reach / CONTEXT)
    divisor = 2 ** int(math.log2(max(room, 1)))
    for holder in (small, *ropes):
        for key in (*_POSITIONS, _ORIGINAL, "initial_context_length"):
            if type(holder.get(key)) is int:
                holder[key] //= divisor
    return small
