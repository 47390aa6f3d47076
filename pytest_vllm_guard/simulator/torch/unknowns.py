"""Follows the values that a rehearsal did not compute, and notes when one reaches the host.

What a model computes may be any number, so zero stands in for it well. A mask, a length or a
placeholder that was left as it was may be one that no GPU would give. A failure after the host has
read such a value says nothing about vLLM.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from pytest_vllm_guard.simulator.cuda import ledger
from pytest_vllm_guard.simulator.torch import effort

# The mark is on the storage, so that views share it and it ends with the memory.
_MARK = "_guard_uncomputed_by"


def origin_of(tensors: Iterable[torch.Tensor]) -> str | None:
    """Names an operation that was not computed, and on which one of these tensors depends."""
    for tensor in tensors:
        if origin := getattr(tensor.untyped_storage(), _MARK, None):
            return str(origin)
    return None


def mark(tensors: Iterable[torch.Tensor], origin: str) -> None:
    for tensor in tensors:
        if tensor.is_cuda:
            vars(tensor.untyped_storage())[_MARK] = origin
        elif effort.holds_indices(tensor):
            ledger.note_uncomputed_read(origin)


def forget(tensor: torch.Tensor) -> None:
    """Call it when the tensor has been overwritten with known values."""
    if tensor.nbytes == (storage := tensor.untyped_storage()).nbytes():
        vars(storage).pop(_MARK, None)


def note_read(tensors: Iterable[torch.Tensor]) -> None:
    if origin := origin_of(filter(effort.holds_indices, tensors)):
        ledger.note_uncomputed_read(origin)
