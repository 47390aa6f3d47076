"""Writes a miniature's checkpoint once, and finds it in the cache from then on."""

from __future__ import annotations

import hashlib
import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from pytest_vllm_guard.core import cache
from pytest_vllm_guard.core.suites import PACKAGE
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import (
    architectures,
    drafters,
    routing,
    seeding,
    shrinking,
    tuning,
    widths,
)
from pytest_vllm_guard.engine.miniature.depth import LAYERS_FOR_EAGLE3, Config
from pytest_vllm_guard.formats import quantise
from pytest_vllm_guard.formats.naming import renumbered
from pytest_vllm_guard.formats.rounding import Rounding
from pytest_vllm_guard.formats.streams import as_published

Tensors = dict[str, torch.Tensor]

_MOST_PARAMETERS = 80_000_000
_TOWER = re.compile(r"vision_tower\.(?!vision_model\.)")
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
    config: Config,
    hf_quant_config: Config | None,
    drafter: Drafter | None,
    seed: int = 0,
    shares: widths.Shares = widths.WHOLE,
) -> Checkpoint:
    """Every run has the same weights, as others would need another compilation."""
    least_layers = LAYERS_FOR_EAGLE3 if drafter and drafter.method == "eagle3" else 2
    small, settings = _shrunken(config, hf_quant_config, max(least_layers, shares.stages), shares)
    if drafter and drafter.method == "draft_model":
        drafter = Drafter(drafter.method, _shrunken(drafter.config or {}, None, 2, shares)[0])
    inputs = json.dumps([small, settings, drafter and vars(drafter)], sort_keys=True)
    key = cache.fingerprint(inputs, seed, _source(), transformers.__version__)
    root = cache.build_once(
        f"models/miniature-{key}", lambda draft: _write(draft, small, settings, drafter, seed)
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


def _source() -> list[bytes]:
    """Returns the code that turns a small config into a checkpoint."""
    modules = (architectures, drafters, routing, seeding, shrinking, tuning, widths)
    paths = [Path(__file__), *(Path(str(each.__file__)) for each in modules)]
    return [path.read_bytes() for path in (*paths, *sorted(PACKAGE.glob("formats/*.py")))]


def _shrunken(
    config: Config, hf_quant_config: Config | None, least_layers: int, shares: widths.Shares
) -> tuple[Config, Config | None]:
    """A format's lists name layers by number, so that they change with the layers."""
    small = shrinking.shrink(config, architectures.complete, least_layers, shares)
    kept = shrinking.original_layers(config, architectures.complete, least_layers)
    for holder in {id(each): each for each in (small, shrinking.text_of(small))}.values():
        for key in {"quantization_config", "compression_config"} & set(holder):
            holder[key] = renumbered(holder[key], kept)
    return small, renumbered(hf_quant_config, kept)


def _write(
    root: Path, small: Config, hf_quant_config: Config | None, drafter: Drafter | None, seed: int
) -> None:
    tensors = _seeded(small, seed, root)
    has_mtp = drafter is not None and drafter.config is None
    stored = drafters.with_mtp(tensors, small) if has_mtp else tensors
    quantised = quantise(stored, small, hf_quant_config)
    _save(root / "target", small, as_published(quantised.tensors))
    if hf_quant_config:
        (root / "target" / "hf_quant_config.json").write_text(json.dumps(hf_quant_config))
    plain = {name: quantised.plain[name] for name in tensors}
    _save(root / "plain", architectures.unquantised(small), plain)
    if drafter and drafter.config is not None:
        if drafter.method == "draft_model":
            own = quantise(_seeded(drafter.config, seed, root), drafter.config).tensors
            _save(root / "drafter", drafter.config, own)
        else:
            _save(root / "drafter", *drafters.eagle(drafter.method, drafter.config, small, tensors))
    facts = {"digest": _digest(quantised.tensors), "rounding": quantised.rounding.to_json()}
    (root / "facts.json").write_text(json.dumps(facts))


def _seeded(small: Config, seed: int, root: Path) -> Tensors:
    """Only transformers knows how its modules' names become those of a checkpoint, and back."""
    outline = architectures.empty_model(small, "meta")
    size = sum(each.numel() for each in (*outline.parameters(), *outline.buffers()))
    if size > _MOST_PARAMETERS:
        raise NotChecked(
            f"The miniature would still have {size // 10**6:,} million parameters, and at most "
            f"{_MOST_PARAMETERS // 10**6} million are computed."
        )
    task = architectures.asking_transformers("run the miniature")
    with task, tempfile.TemporaryDirectory(dir=root) as name:
        scratch = Path(name)
        initial = _as_saved(architectures.empty_model(small), scratch / "initial")
        width = outline.get_input_embeddings().weight.shape[1]
        _save(
            scratch / "drawn",
            architectures.unquantised(small),
            seeding.seeded(initial, width, seed),
        )
        model = architectures.load(scratch / "drawn")
        tuning.tune(model, seed)
        return {
            name: tensor.to(
                _dtype_of(small) if tensor.is_floating_point() else tensor.dtype, copy=True
            )
            for name, tensor in _as_saved(model, scratch / "tuned").items()
        }


def _as_saved(model: transformers.PreTrainedModel, folder: Path) -> Tensors:
    with architectures.asking_transformers("save the miniature"):
        model.save_pretrained(folder)
    tensors: Tensors = load_file(folder / _WEIGHTS)
    tower = model.config.to_dict().get("vision_config") or {}
    if tower.get("model_type") in ("siglip_vision_model", "clip_vision_model"):
        # Newer transformers leaves out a level that published checkpoints have.
        return {_TOWER.sub(r"\g<0>vision_model.", name): each for name, each in tensors.items()}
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
