"""Works out how a deployment pools, from its own files and flags, and pools so in plain torch."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature import seeding
from pytest_vllm_guard.engine.miniature.depth import Config

_METHODS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "CLS": lambda states: states[:1],
    "LAST": lambda states: states[-1:],
    "MEAN": lambda states: states.mean(0, keepdim=True),
    "ALL": lambda states: states,
}
_MODES = {"cls": "CLS", "cls_token": "CLS", "lasttoken": "LAST", "mean": "MEAN"}
_MODES["mean_tokens"] = "MEAN"
_PACKAGE = "sentence_transformers.models"
_SETTINGS = "sentence_bert_config.json"


@dataclass
class Modules:
    """These are what sentence-transformers' files put behind the model."""

    listed: list[tuple[str, Config]] = field(default_factory=list)
    """Each has the name of its class, and its config."""
    settings: Config | None = None

    @classmethod
    def read(cls, file_of: Callable[[str], Any]) -> Modules:
        listed = []
        for each in file_of("modules.json") or ():
            name = str(each["type"]).rpartition(".")[2]
            if name in ("Pooling", "Dense"):
                listed.append((name, file_of(f"{each['path']}/config.json") or {}))
            elif name in ("Transformer", "Normalize"):
                listed.append((name, {}))
            else:
                raise NotChecked(f"the reference lacks sentence-transformers' {name:.40}")
        return cls(listed, file_of(_SETTINGS))

    def has(self, name: str) -> bool:
        return any(name == own for own, _ in self.listed)

    @property
    def method(self) -> str | None:
        config = next((config for name, config in self.listed if name == "Pooling"), {})
        modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True]
        modes = [config["pooling_mode"]] if "pooling_mode" in config else modes
        modes = [mode for mode in modes if mode != "include_prompt"]
        if len(modes) > 1 or (modes and str(modes[0]) not in _MODES):
            raise NotChecked(f"the reference cannot pool by {modes!r:.60}")
        return _MODES[modes[0]] if modes else None

    def dense_layers(self, width: int) -> list[tuple[dict[str, torch.Tensor], Config]]:
        """Each keeps the miniature's width, and has weights that 16 bits hold."""
        layers: list[tuple[dict[str, torch.Tensor], Config]] = []
        for config in (config for name, config in self.listed if name == "Dense"):
            name = f"dense.{len(layers)}"
            drawn = {"linear.weight": seeding.normal(name, 0, width, width) / width**0.5}
            if config.get("bias", True):
                drawn["linear.bias"] = seeding.normal(name, 1, width) / 4
            weights = {key: each.bfloat16().float() for key, each in drawn.items()}
            layers.append((weights, config | {"in_features": width, "out_features": width}))
        return layers

    def write(self, folder: Path, width: int) -> None:
        entries, layers = [], iter(self.dense_layers(width))
        for number, (name, given) in enumerate(self.listed):
            path, config = "" if name == "Transformer" else f"{number}_{name}", given
            entries.append({"idx": number, "path": path, "type": f"{_PACKAGE}.{name}"})
            if name in ("Pooling", "Dense"):
                (folder / path).mkdir()
                if name == "Dense":
                    weights, config = next(layers)
                    save_file(weights, folder / path / "model.safetensors")
                (folder / path / "config.json").write_text(json.dumps(config))
        for name, content in {"modules.json": entries, _SETTINGS: self.settings}.items():
            if content:
                (folder / name).write_text(json.dumps(content))


class Pooler:
    def __init__(self, task: str, config: Config, modules: Modules, given: Any, own: Any) -> None:
        """`given` is --pooler-config, if any. `own` is what vLLM made of it.

        That serves only for an architecture's defaults, which no file has.
        """
        self.task, self._config, self._modules, self._given = task, config, modules, given
        self.method: str = (
            self._option("seq_pooling_type") or modules.method or own.seq_pooling_type
        )
        if task.startswith("token_"):
            self.method = own.tok_pooling_type
        if self.method not in _METHODS:
            raise NotChecked(f"the reference cannot pool by {self.method}")
        is_activated = self._option("use_activation")
        if is_activated is None and task == "embed" and modules.has("Pooling"):
            is_activated = modules.has("Normalize")
        self._is_activated = (
            own.use_activation if is_activated is None else is_activated
        ) is not False

    def _option(self, name: str) -> Any:
        return getattr(self._given, name, None)

    def pooled(self, states: torch.Tensor) -> torch.Tensor:
        return _METHODS[self.method](states)

    def embedding(self, states: torch.Tensor) -> torch.Tensor:
        rows = self.pooled(states)
        for weights, config in self._modules.dense_layers(states.shape[-1]):
            rows = torch.nn.functional.linear(
                rows, weights["linear.weight"], weights.get("linear.bias")
            )
            rows = _activation(config.get("activation_function") or "torch.nn.Identity")(rows)
        rows = rows[:, : self._option("dimensions")]
        return torch.nn.functional.normalize(rows) if self._is_activated else rows

    def scores(self, logits: torch.Tensor, as_cross_encoder: bool = True) -> torch.Tensor:
        logits = logits - (self._option("logit_mean") or self._option("logit_bias") or 0)
        logits = logits / (self._option("logit_sigma") or 1)
        problem, named = self._config.get("problem_type"), self._config.get("sentence_transformers")
        name = (named or {}).get("activation_fn")
        name = name or self._config.get("sbert_ce_default_activation_function")
        if not self._is_activated or problem == "regression":
            return logits
        if name and as_cross_encoder and not problem:
            return _activation(name)(logits)
        is_apart = problem == "multi_label_classification" or logits.shape[-1] == 1
        return logits.sigmoid() if is_apart else logits.softmax(-1)


def _activation(name: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """A model's file names it, so that nothing is imported."""
    known: dict[str, Callable[[torch.Tensor], torch.Tensor]]
    known = {"Identity": torch.clone, "Tanh": torch.tanh, "Sigmoid": torch.sigmoid}
    known |= {"ReLU": torch.relu, "GELU": torch.nn.functional.gelu}
    if (found := known.get(name.rpartition(".")[2])) is None:
        raise NotChecked(f"the reference lacks the activation {name:.60}")
    return found
