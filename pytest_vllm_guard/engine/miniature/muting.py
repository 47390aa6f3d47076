"""Silences layers of a running engine. `collective_rpc` calls it with a worker."""

from __future__ import annotations

import re
from typing import Any

import torch

_LAYER = re.compile(r"(?<!visual)\.(?:layers|h|blocks)\.(\d+)\.")

_kept: dict[str, torch.Tensor] = {}


def silence(worker: Any, layers: set[int]) -> set[int]:
    """Every other layer gets its weights back. Returns those of these that it does not have.

    It writes in place, so that the graphs see it. A scale of inputs is a divisor, and stays.
    """
    missing = set(layers)
    for name, parameter in worker.model_runner.get_model().named_parameters():
        own, found = name.rpartition(".")[2], _LAYER.search(name)
        is_weight = (parameter.dim() > 1 or own.endswith(("weight", "bias"))) and "input" not in own
        if is_weight and found:
            missing.discard(layer := int(found[1]))
            with torch.inference_mode():
                weight = _kept.setdefault(name, parameter.clone())
                parameter.zero_() if layer in layers else parameter.copy_(weight)
    return missing
