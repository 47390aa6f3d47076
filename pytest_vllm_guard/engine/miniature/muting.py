"""Silences one layer of a running engine. `collective_rpc` calls it with a worker."""

from __future__ import annotations

import re
from typing import Any

import torch

_LAYER = re.compile(r"(?<!visual)\.(?:layers|h|blocks)\.(\d+)\.")


def mute(worker: Any, layer: int) -> None:
    """It writes in place, so that the graphs see it. A scale of inputs is a divisor, and stays."""
    for name, parameter in worker.model_runner.get_model().named_parameters():
        own, found = name.rpartition(".")[2], _LAYER.search(name)
        is_weight = (parameter.dim() > 1 or own.endswith(("weight", "bias"))) and "input" not in own
        if is_weight and found and int(found[1]) == layer:
            with torch.inference_mode():
                parameter.zero_()
