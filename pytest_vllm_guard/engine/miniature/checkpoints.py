"""Writes a miniature's checkpoint once, and finds it in the cache from then on."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from pytest_vllm_guard.core import cache
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import architectures, seeding, shrinking, tuning
from pytest_vllm_guard.engine.miniature.depth import Config
from pytest_vllm_guard.engine.miniature.formats import quantise
from pytest_vllm_guard.engine.miniature.formats.rounding import Rounding

Tensors = dict[str, torch.Tensor]

_MOST_PARAMETERS = 80_000_000
_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Drafter:
    method: str
    config: Config | None
    """This is None for layers that predict further tokens in the target's own checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    """This is for vLLM, in the deployment's format."""
    plain: Path
    """This is for transformers, and has the weights as they were quantised."""
    drafter_folder: Path | None
    digest: str
    """It is of the target's tensors."""
    rounding: Rounding
    differs: list[str]
    """These sentences say what was cut."""


def build(
    config: Config, hf_quant_config: Config | None, drafter: Drafter | None, seed: int
) -> Checkpoint:
    small = shrinking.shrink(config, architectures.complete)
    source = [
        path.read_bytes()
        for path in sorted(Path(__file__).parent.rglob("*.py"))
        if _shapes_weights(path)
    ]
    inputs = json.dumps([small, hf_quant_config, drafter and vars(drafter)], sort_keys=True)
    key = cache.fingerprint(inputs, seed, source, transformers.__version__)
    root = cache.build_once(
        f"models/miniature-{key}",
        lambda draft: _write(draft, small, hf_quant_config, drafter, seed),
    )
    facts = json.loads((root / "facts.json").read_text())
    return Checkpoint(
        folder=root / "target",
        plain=root / "plain",
        drafter_folder=root / "drafter" if (root / "drafter").is_dir() else None,
        digest=facts["digest"],
        rounding=Rounding.from_json(facts["rounding"]),
        differs=shrinking.differences(config, small, architectures.complete),
    )


def _shapes_weights(path: Path) -> bool:
    writers = "architectures checkpoints drafters formats routing seeding tuning".split()
    return path.stem in writers or path.parent.name in writers


def _write(
    root: Path, small: Config, hf_quant_config: Config | None, drafter: Drafter | None, seed: int
) -> None:
    tensors = _seeded(small, seed, root / "scratch")
    quantised = quantise(tensors, small, hf_quant_config)
    _save(root / "target", small, quantised.tensors)
    if hf_quant_config:
        (root / "target" / "hf_quant_config.json").write_text(json.dumps(hf_quant_config))
    plain = {name: quantised.plain[name] for name in tensors}
    _save(root / "plain", architectures.unquantised(small), plain)
    facts = {"digest": _digest(quantised.tensors), "rounding": quantised.rounding.to_json()}
    (root / "facts.json").write_text(json.dumps(facts))


def _seeded(small: Config, seed: int, scratch: Path) -> Tensors:
    """Only transformers knows how its modules' names become those of a checkpoint, and back."""
    size = sum(each.numel() for each in architectures.empty_model(small, "meta").parameters())
    if size > _MOST_PARAMETERS:
        raise NotChecked(
            f"The miniature would still have {size // 10**6:,} million parameters, and at most "
            f"{_MOST_PARAMETERS // 10**6} million are computed."
        )
    model = architectures.empty_model(small)
    width = model.get_input_embeddings().weight.shape[1]
    drawn = seeding.seeded(_as_saved(model, scratch), width, seed)
    _save(scratch, architectures.unquantised(small), drawn)
    model = architectures.load(scratch)
    with architectures.asking_transformers("run the miniature"):
        tuning.tune(model, seed)
    dtype = _dtype_of(small)
    tuned = {
        name: tensor.to(dtype, copy=True) if tensor.is_floating_point() else tensor.clone()
        for name, tensor in _as_saved(model, scratch).items()
    }
    return tuned


def _as_saved(model: transformers.PreTrainedModel, scratch: Path) -> Tensors:
    folder = scratch.with_suffix(".saved")
    with architectures.asking_transformers("save the miniature"):
        model.save_pretrained(folder)
    tensors = load_file(folder / _WEIGHTS)
    cache.remove(folder)
    cache.remove(scratch)
    return tensors


def _dtype_of(config: Config) -> torch.dtype:
    holders = (config, shrinking.text_of(config))
    names = [holder.get(key) for holder in holders for key in ("dtype", "torch_dtype")]
    return torch.float16 if next(filter(None, names), None) == "float16" else torch.bfloat16


def _save(folder: Path, config: Config, tensors: Tensors) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    apart = {
        name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()
    }
    save_file(apart, folder / _WEIGHTS, metadata={"format": "pt"})


def _digest(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()[:16]
