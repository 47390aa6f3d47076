"""Cuts the encoders of images and sound, and with them the settings that follow their sizes."""

from __future__ import annotations

import math
import re
from typing import Any

from pytest_vllm_guard.engine.miniature import widths
from pytest_vllm_guard.engine.miniature.depth import Config

NAME = re.compile(r"(vision|visual|audio|speech|image|video)\w*_config$")

_DEPTH = re.compile(r"^depth$|^(num_hidden|num|encoder|decoder)_layers$")
_HEADS = (*widths.HEADS, "encoder_attention_heads", "decoder_attention_heads")
_LAYER_NUMBERS = re.compile(r"_(indexes|indices)$")
_MOST_PATCHES = 16  # along one side
_FEWEST_TOKENS, _MOST_TOKENS = 4, 64  # of an image whose size is free
_MOST_TILES = 4

_SIDES = re.compile(r"^(size|crop_size|(max_)?image_size|image_grid_pinpoints)$")
_TOKENS = re.compile(r"^image_seq_len(gth)?$|^mm_tokens_per_image$")
_TILES = re.compile(r"^max_(patches|num_tiles|tiles|image_tiles|dynamic_patch|num_crops)$")
_DURATIONS = ("max_source_positions", "chunk_length", "n_samples", "nb_max_frames")


def narrowed(config: Config, text_width: int, new_text_width: int, ranks: int = 1) -> Config:
    """It keeps its heads' size, and has two layers. Its heads divide among the ranks."""
    own_widths = ("embed_dim", *widths.WIDTHS)
    width, heads = widths.size_of(config, own_widths), widths.size_of(config, _HEADS)
    if not width or not heads or width % heads:
        return config
    kept = min(heads, math.lcm(2, ranks))
    new_width = width // heads * kept
    small = following(config, divisor_of(config))
    for key, value in config.items():
        if isinstance(value, list) and _LAYER_NUMBERS.search(key):
            small[key] = [1][: len(value)]
        elif type(value) is not int:
            continue
        elif _DEPTH.search(key):
            small[key] = min(value, 2)
        elif key in _HEADS + widths.KV_HEADS:
            small[key] = min(value, kept)
        elif value == width and key in own_widths:
            small[key] = new_width
        elif widths.INNER.search(key):
            small[key] = value // width * new_width if value % width == 0 else 128
        elif re.search(r"_(size|dim|dims)$", key) and value == text_width and "image" not in key:
            small[key] = new_text_width
        elif re.search(r"(put|proj\w*)_dims?$", key):
            small[key] = min(value, 256)
    return small


def vision_of(config: Config) -> Config:
    names = (key for key in config if NAME.search(key) and "vis" in key)
    return next((config[key] for key in names if isinstance(config[key], dict)), {})


def divisor_of(tower: Config) -> int:
    """Says how much shorter an image's sides become. Patches are merged in twos or in fours."""
    size, patch = (_first(tower.get(key)) for key in ("image_size", "patch_size"))
    if not (type(size) is type(patch) is int and 0 < patch <= size):
        return 1
    side = size // patch
    sides = [each for each in range(4, _MOST_PATCHES + 1) if side % each == 0]
    return side // max(sides, key=lambda each: (each % 4 == 0, each % 2 == 0, each), default=side)


def following(settings: Config, divisor: int) -> Config:
    """Cuts what a model's config or its processor's says of the sizes of images and sound."""
    small = dict(settings)
    for key, value in settings.items():
        if _SIDES.search(key):
            small[key] = _divided(value, divisor)
        elif _TOKENS.search(key):
            small[key] = _divided(value, divisor**2)
        elif _TILES.search(key) and type(value) is int:
            small[key] = min(value, _MOST_TILES)
        elif key == "max_soft_tokens":
            small[key] = 70  # its class takes no fewer
    return small


def briefer(settings: Config) -> Config:
    """An encoder-decoder that always hears 30 seconds then hears 3.

    A decoder's tower is left as it is, since short sounds are few tokens there anyway.
    """
    small = {k: briefer(v) if isinstance(v, dict) else v for k, v in settings.items()}
    return small | {
        key: value // 10
        for key, value in settings.items()
        if key in _DURATIONS and type(value) is int and value % 30 == 0
    }


def for_a_processor(settings: Config, divisor: int) -> Config:
    small = following(settings, divisor)
    for key, value in settings.items():
        if isinstance(value, dict) and re.search(r"(processor|extractor|kwargs)$", key):
            small[key] = for_a_processor(value, divisor)
    patch, merged = settings.get("patch_size"), settings.get("merge_size")
    if type(patch) is type(merged) is int:  # its sizes are then areas
        least, most = (count * (patch * merged) ** 2 for count in (_FEWEST_TOKENS, _MOST_TOKENS))
        small["size"] = {"shortest_edge": least, "longest_edge": most}
        bounds = {"min_pixels": least, "max_pixels": most}
        small |= {key: value for key, value in bounds.items() if key in settings}
    elif isinstance(tile := small.get("max_image_size"), dict) and "longest_edge" in tile:
        small["size"] = {"longest_edge": 2 * tile["longest_edge"]}
    small.pop("mel_filters", None)  # its class computes them again
    return small


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _divided(value: Any, divisor: int) -> Any:
    if isinstance(value, dict):
        return {key: _divided(each, divisor) for key, each in value.items()}
    if isinstance(value, list):
        return [_divided(each, divisor) for each in value]
    return max(value // divisor, 1) if type(value) is int and value > 0 else value
