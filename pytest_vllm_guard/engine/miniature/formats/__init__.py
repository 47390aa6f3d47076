"""Writes plain tensors in a deployment's quantised format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.engine.miniature.formats.rounding import Rounding


@dataclass(frozen=True)
class Quantised:
    tensors: dict[str, torch.Tensor]
    """These are for vLLM's loader."""
    plain: dict[str, torch.Tensor]
    """These have the names that came in. Those that were quantised are in float32."""
    rounding: Rounding


def quantise(
    tensors: dict[str, torch.Tensor],
    config: dict[str, Any],
    hf_quant_config: dict[str, Any] | None = None,
) -> Quantised:
    if hf_quant_config or config.get("quantization_config"):
        raise NotChecked("The miniature cannot write a quantised checkpoint.")
    return Quantised(tensors, tensors, Rounding())
