"""Reads an adapter's configuration and the header of its weights, and never the weights."""

from __future__ import annotations

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pytest_vllm_guard.engine.miniature import architectures
from pytest_vllm_guard.engine.miniature.depth import Config
from pytest_vllm_guard.engine.weights.headers import (
    LARGEST_HEADER,
    LFS_POINTER,
    Folder,
    NoHeaders,
    Source,
)
from pytest_vllm_guard.engine.weights.hub import Hub
from pytest_vllm_guard.formats import naming

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
_ON_THE_HUB = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class Factor(NamedTuple):
    """An adapter adds B times A to a module's weight."""

    module: str
    is_of_an_embedding: bool
    letter: str


def factor_of(name: str) -> Factor | None:
    found = _FACTOR.fullmatch(name)
    return Factor(found[1], bool(found[2]), found[3]) if found else None


def weight_of(module: str, weights: dict[str, Any]) -> str | None:
    return next(
        (n for each in naming.spellings(module) if (n := f"{each}.weight") in weights), None
    )


@dataclass(frozen=True)
class Outline:
    config: dict[str, Any]
    tensors: dict[str, Tensor]

    def scale(self, module: str, rank: int) -> float:
        """This is what PEFT multiplies by."""
        patterns = self.config.get("alpha_pattern") or {}
        own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = float(next(own, self.config["lora_alpha"]))
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def is_transposed(self, factor: Factor) -> bool:
        return factor.is_of_an_embedding or bool(self.config.get("fan_in_fan_out"))

    def misfit(self, sizes: dict[str, tuple[int, ...]]) -> str | None:
        """vLLM finds one that is too large only at its first request, and one too small never."""
        for name, tensor in self.tensors.items():
            factor = factor_of(name)
            weight = factor and weight_of(factor.module, sizes)
            if not (factor and weight and len(tensor.shape) == len(sizes[weight]) == 2):
                continue
            side = int(factor.letter == "A")
            size = sizes[weight][side ^ self.is_transposed(factor)]
            is_a_vocabulary = factor.is_of_an_embedding or naming.is_head(factor.module)
            if tensor.shape[side] != size and not is_a_vocabulary:
                return (
                    f"it was made for another model: {name} has the shape {list(tensor.shape)}, "
                    f"where this model needs a size of {size}"
                )
        return None


def sizes_in(model: Config) -> dict[str, tuple[int, ...]]:
    outline = architectures.empty_model(model, "meta")
    return {name: tuple(each.shape) for name, each in outline.named_parameters()}


def read(path: str, token: str | bool | None) -> Outline:
    source: Source = Folder(folder := Path(path).expanduser())
    if not folder.is_dir():
        if not _ON_THE_HUB.fullmatch(path):
            raise NoHeaders(f"{path} is not on this machine")
        source = Hub(path, None, token, ())
    if WEIGHTS not in source.list():
        raise NoHeaders(f"{source.place} has no {WEIGHTS}")
    file = CONFIG
    try:
        config = json.loads(source.read(CONFIG, LARGEST_HEADER))
        float(config["lora_alpha"])
        file, start = WEIGHTS, source.read(WEIGHTS, 8)
        if start == LFS_POINTER:
            raise NoHeaders(f"{WEIGHTS} in {source.place} is a Git LFS pointer; run git lfs pull")
        length = min(int.from_bytes(start, "little"), LARGEST_HEADER)
        header = json.loads(source.read(WEIGHTS, 8 + length)[8:])
        header.pop("__metadata__", None)
        tensors = {
            name: Tensor(e["dtype"], tuple(map(int, e["shape"]))) for name, e in header.items()
        }
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise NoHeaders(f"{file} in {source.place} is damaged; copy it again") from error
    return Outline(config, tensors)
