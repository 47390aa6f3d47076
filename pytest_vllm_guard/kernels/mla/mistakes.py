"""Says which mistake would give a wrong output of vLLM's MLA layer."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from pytest_vllm_guard.datatypes.errors import CheckFailed


def in_plan(_call: Any) -> Iterator[tuple[str, str]]:
    return iter(())


def in_output(call: Any, output: torch.Tensor) -> Iterator[tuple[str, str]]:
    if not hasattr(call, "merged_parts"):  # FlashInfer's own kernels are called with no merge
        return

    def in_base_two(request: int, logits: torch.Tensor) -> torch.Tensor:
        parts = logits.tensor_split(call.merged_parts(request), -1)
        excess = 1 / math.log(2) - 1
        return torch.cat([each + excess * each.logsumexp(-1, True) for each in parts], -1)

    with contextlib.suppress(CheckFailed):
        call.compare(output, in_base_two)
        yield "base_two", "it is right if the merge takes log-sums in base 2 for natural ones"
