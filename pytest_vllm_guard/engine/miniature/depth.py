"""Chooses the few layers that show each kind of a model's layers, and cuts its config to them."""

from __future__ import annotations

import re
from typing import Any

from pytest_vllm_guard.datatypes.errors import NotChecked

Config = dict[str, Any]

DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
LAYERS_FOR_EAGLE3 = 4
"""It reads three inner states, and older releases take none from either end."""
MOST_LAYERS = 12
DEEPEST = 1024

_FOR_EACH_LAYER = re.compile(r"layer|_types?$|pattern$|ratios$|_list$|intermediate_size$")
_NUMBERS_OF_LAYERS = re.compile(r"layers$|_(layer_ids?|idxs?|indices|indexes)$|layer_id")
_INTERVAL = re.compile(
    r"(layers?|attention|attn|sparse|moe|window)_(interval|step|period|pattern|freq)$|every_n"
)
_LEADING = re.compile(
    r"^first_k_|^(num|n)_(dense|hash)_(layers|blocks)$|^max_window_layers$|layer_start_index$"
)
_TRAILING = re.compile(r"shared_layers$")
_LAST = re.compile(r"layer_end_index$")


def depth_of(config: Config) -> int:
    """A model with no number of layers lists their kinds."""
    listed = config.get("layers_block_type") or config.get("hybrid_override_pattern")
    fallback = len(listed) if isinstance(listed, (list, str)) else None
    depth = next((config[key] for key in DEPTHS if config.get(key) is not None), fallback)
    if type(depth) is not int or not 0 < depth <= DEEPEST:
        raise NotChecked(f"The model's config gives {depth!r:.40} as its number of layers.")
    return depth


def kept_layers(config: Config, least: int = 2) -> list[int]:
    """Returns the numbers of the layers that the miniature keeps, in order."""
    depth = depth_of(config)
    kinds = [
        [_mark(key, value, layer, config, depth) for key, value in config.items()]
        for layer in range(depth)
    ]
    kept = [layer for layer in range(depth) if kinds.index(kinds[layer]) == layer]
    # An interval counts layers, so that none may be left out before the last that is kept.
    if any(_is_interval(key, value) for key, value in config.items()):
        kept = list(range(kept[-1] + 1))
    spare = [layer for layer in range(depth) if layer not in kept]
    kept = sorted(kept + spare[: max(0, least - len(kept))])
    if len(kept) > MOST_LAYERS:
        raise NotChecked(
            f"The model needs {len(kept)} layers to show each kind, and a miniature has at most "
            f"{MOST_LAYERS}."
        )
    return kept


def with_layers(config: Config, kept: list[int]) -> Config:
    depth = depth_of(config)
    return {key: _cut(key, value, kept, depth) for key, value in config.items()}


def _is_interval(key: str, value: object) -> bool:
    return type(value) is int and value > 1 and bool(_INTERVAL.search(key))


def _numbers_layers(key: str, value: object, depth: int) -> bool:
    if not isinstance(value, list) or not _NUMBERS_OF_LAYERS.search(key) or key.startswith("mtp"):
        return False
    numbers = all(type(item) is int and 0 <= item <= depth for item in value)
    return numbers and len(set(value)) == len(value) and not (len(value) == depth == 2)


def _describes_layers(key: str, value: object, depth: int) -> bool:
    """Such a list may go on with the layers that predict further tokens."""
    is_list = isinstance(value, list) or (isinstance(value, str) and key.endswith("pattern"))
    named = _FOR_EACH_LAYER.search(key) and not key.startswith("mtp")
    return bool(is_list and named and depth <= len(value) <= depth + 3)  # type: ignore[arg-type]


def _by_layer(key: str, value: object) -> dict[int, Any] | None:
    if (
        isinstance(value, dict)
        and "layer" in key
        and all(re.fullmatch(r"\d{1,4}", n) for n in value)
    ):
        return {int(number): settings for number, settings in value.items()}
    return None


def _mark(key: str, value: Any, layer: int, config: Config, depth: int) -> object:
    """Says what one setting makes of one layer. Layers with the same marks are of one kind."""
    if _numbers_layers(key, value, depth):
        return layer in value
    if _describes_layers(key, value, depth):
        return value[layer]
    if settings := _by_layer(key, value):
        return settings.get(layer)
    if _is_interval(key, value):
        offset = config.get(key.replace("period", "offset")) if "period" in key else value - 1
        return layer % value == offset
    if type(value) is not int:
        return None
    if _LEADING.search(key):
        unused = "window" in key and not config.get("use_sliding_window")
        return unused or layer < value
    if _TRAILING.search(key):
        return layer >= depth - value
    return 0 <= value < layer if _LAST.search(key) else None


def _cut(key: str, value: Any, kept: list[int], depth: int) -> object:
    if _numbers_layers(key, value, depth):
        return [new for new, old in enumerate(kept) if old in value]
    if _describes_layers(key, value, depth):
        items = [value[layer] for layer in kept] + list(value[depth:])
        return "".join(items) if isinstance(value, str) else items
    if settings := _by_layer(key, value):
        return {str(new): settings[old] for new, old in enumerate(kept) if old in settings}
    if type(value) is not int:
        return value
    if key in DEPTHS:
        return len(kept) * value // depth
    if _LEADING.search(key):
        return sum(layer < value for layer in kept)
    if _TRAILING.search(key):
        return sum(layer >= depth - value for layer in kept)
    if _LAST.search(key) and value >= 0:
        return sum(layer <= value for layer in kept) - 1
    return value
