"""Writes a small adapter with seeded weights, and the reference's weights with it added."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import seeding
from pytest_vllm_guard.engine.miniature.adapters import outlines
from pytest_vllm_guard.engine.miniature.adapters.outlines import (
    Outline,
    Tensor,
    factor_of,
    weight_of,
)
from pytest_vllm_guard.engine.miniature.checkpoints import Checkpoint
from pytest_vllm_guard.formats import naming

_MODEL = "model.safetensors"
_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_USUAL = re.compile(r".*\.\d+\.(self_attn\.[qkvo]|mlp\.(gate|up|down))_proj\.weight")
_CUT_AWAY = re.compile(r"\.experts\.\d+\.|vis(ion|ual)|audio|projector")
_LAYER = re.compile(r"layers\.(\d+)\.")
_ROUTER = re.compile(r"\.(gate|router)$")
_SHARE = 0.5
"""An adapter moves each weight by about this share of its size."""
# vLLM's --lora-target-modules names its own fused modules.
_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}


def plain_outline(checkpoint: Checkpoint, rank: int, targets: Sequence[str] | None) -> Outline:
    """It adapts the usual projections, for a deployment that names no adapter."""
    tensors, modules = {}, set()
    for name, weight in load_file(checkpoint.plain / _MODEL).items():
        module = name.removesuffix(".weight")
        if _USUAL.fullmatch(name) and not _CUT_AWAY.search(name) and _is_targeted(module, targets):
            modules.add(module.rpartition(".")[2])
            for letter, shape in (("A", (rank, weight.shape[1])), ("B", (len(weight), rank))):
                tensors[f"base_model.model.{module}.lora_{letter}.weight"] = Tensor("F32", shape)
    if not tensors:
        raise NotChecked("we have no adapter for this model's modules; name one in --lora-modules")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    return Outline(config | {"target_modules": sorted(modules)}, tensors)


def cut(outline: Outline, checkpoint: Checkpoint, layers: list[int]) -> Outline:
    """A tensor that names no module of the model stays as it is, for vLLM to judge."""
    weights, tensors = load_file(checkpoint.plain / _MODEL), {}
    layers = _adapted_layers(outline, weights, layers)
    for name, tensor in naming.renumbered(outline.tensors, layers).items():
        factor = factor_of(name)
        if ".experts." in name and factor and not _CUT_AWAY.search(name):
            raise NotChecked("it adapts all of a layer's experts in one tensor")
        if factor and len(tensor.shape) == 2 and (weight := weight_of(factor.module, weights)):
            rows, columns = weights[weight].shape[:: -1 if outline.is_transposed(factor) else 1]
            shape = (tensor.shape[0], columns) if factor.letter == "A" else (rows, tensor.shape[1])
            tensor = tensor._replace(shape=shape)
        elif factor and naming.is_head(factor.module):
            raise NotChecked("it adapts a head that is tied to the embedding")
        elif _CUT_AWAY.search(name):
            continue
        else:
            tensor = tensor._replace(shape=tuple(min(each, 256) for each in tensor.shape))
        tensors[name] = tensor
    if not tensors:
        raise NotChecked("it adapts none of the layers that the miniature keeps")
    patterns = {key: outline.config.get(key) or {} for key in ("alpha_pattern", "rank_pattern")}
    return Outline(outline.config | naming.renumbered(patterns, layers), tensors)


def _adapted_layers(
    outline: Outline, weights: dict[str, torch.Tensor], kept: list[int]
) -> list[int]:
    """Where the adapter leaves a kept layer alone, its last layer with such modules stands in."""
    modules = {factor.module for factor in filter(None, map(factor_of, outline.tensors))}
    adapted = sorted({int(n[1]) for each in modules if (n := _LAYER.search(each))}, reverse=True)

    def fits(old: int, new: int) -> bool:
        moved = naming.renumbered(sorted(filter(_LAYER.search, modules)), [-1] * new + [old])
        return all(weight_of(each, weights) or _CUT_AWAY.search(each) for each in moved)

    return [
        own if own in adapted else next((each for each in adapted if fits(each, new)), own)
        for new, own in enumerate(kept)
    ]


def stray_of(outline: Outline, checkpoint: Checkpoint) -> str | None:
    weights = load_file(checkpoint.plain / _MODEL)
    factors = ((name, factor_of(name)) for name in outline.tensors)
    return next((name for name, own in factors if own and not weight_of(own.module, weights)), None)


def write(
    root: Path, outline: Outline, checkpoint: Checkpoint, seed: int, targets: Sequence[str] | None
) -> tuple[Path, Path]:
    """Returns the adapter's folder, and that of the reference."""
    weights = load_file(checkpoint.plain / _MODEL)
    config = json.loads((checkpoint.plain / "config.json").read_text())
    tensors = {
        name: seeding.normal(name, seed, *each.shape).to(_DTYPES.get(each.dtype, torch.float32))
        for name, each in outline.tensors.items()
    }
    for name, down in list(tensors.items()):
        factor, other = factor_of(name), re.sub(r"A(\.weight)?$", r"B\1", name)
        weight = factor and factor.letter == "A" and weight_of(factor.module, weights)
        if not (factor and weight and other in tensors and down.dim() == 2):
            continue
        if factor.is_of_an_embedding and not any(naming.is_head(n[:-7]) for n in weights):
            weights["lm_head.weight"] = weights[weight].clone()  # the adapter leaves it alone
            config["tie_word_embeddings"] = False
        is_transposed, scale = (
            outline.is_transposed(factor),
            outline.scale(factor.module, len(down)),
        )
        own = weights[weight].float().T if is_transposed else weights[weight].float()
        # Rows and columns of zeros stay so, and a router stays, as the routing's margins need.
        share = 0 if _ROUTER.search(factor.module) else _SHARE / len(down) ** 0.5 / (scale or 1)
        down *= own.std(0) / own.std() / own.shape[1] ** 0.5
        tensors[other] *= own.std(1, keepdim=True) * share * own.shape[1] ** 0.5
        for each in (down, tensors[other]):  # so that loading them rounds nothing
            each.copy_(each.bfloat16())
        if _is_targeted(factor.module, targets):
            own = own + scale * tensors[other].float() @ down.float()
            weights[weight] = (own.T if is_transposed else own).contiguous()
    _save(root / "adapter", outlines.CONFIG, outline.config, outlines.WEIGHTS, tensors)
    _save(root / "plain", "config.json", config, _MODEL, weights)
    return root / "adapter", root / "plain"


def _is_targeted(module: str, targets: Sequence[str] | None) -> bool:
    own = module.rpartition(".")[2]
    return not targets or own in targets or _FUSED.get(own) in targets


def _save(
    folder: Path, name: str, config: object, file: str, tensors: dict[str, torch.Tensor]
) -> None:
    folder.mkdir(parents=True)
    (folder / name).write_text(json.dumps(config))
    save_file(tensors, folder / file, metadata={"format": "pt"})
