"""Decides what a rehearsal computes: the integers that steer an engine, and few floats.

Any other result stays zero, in pages that take no RAM.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import execution
from pytest_vllm_guard.simulator.policy import policy

_INDEX_TYPES = {torch.bool, torch.int16, torch.int32, torch.int64, torch.uint32, torch.uint64}


class Ceilings(NamedTuple):
    """A tensor with more elements than these is not computed."""

    indices: int
    values: int
    runs_triton: bool


_BOOKKEEPING = Ceilings(1 << 27, 1 << 16, True)  # an image's mask has an integer for each pixel
_LOADING = Ceilings(1 << 16, 1 << 12, False)  # packed weights are integers too
_FORWARD = Ceilings(1 << 16, 1 << 4, False)  # what a model computes does not come back to the host


class _Thread(threading.local):
    ceilings = _BOOKKEEPING if policy().compute == "steering" else Ceilings(1 << 63, 1 << 63, True)


_thread = _Thread()


def holds_indices(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _INDEX_TYPES


def is_small(tensor: torch.Tensor) -> bool:
    ceilings = _thread.ceilings
    return bool(tensor.numel() <= ceilings[tensor.dtype not in _INDEX_TYPES])


def may_be_read(tensor: torch.Tensor) -> bool:
    """Whether its stale bytes could reach the host, so that it must be zeroed if not computed."""
    return _thread.ceilings is not _FORWARD or is_small(tensor)


def is_loading() -> bool:
    return _thread.ceilings is _LOADING


def runs_triton() -> bool:
    return _thread.ceilings.runs_triton


@contextlib.contextmanager
def _within(ceilings: Ceilings) -> Iterator[None]:
    earlier, _thread.ceilings = _thread.ceilings, ceilings
    try:
        with execution.paused():
            yield
    finally:
        _thread.ceilings = earlier


def install_in_worker(_gpu_worker: ModuleType) -> None:
    seams.patch("simulator.worker", _within(_LOADING), name="load_model")
    seams.around("simulator.worker", _making_cache, name="initialize_from_config")


def _making_cache(make: Any, worker: Any, *arguments: Any, **options: Any) -> Any:
    result = make(worker, *arguments, **options)
    # Kernels that zero or copy blocks see the cache as integers, and would fill our RAM.
    for layer in worker.vllm_config.compilation_config.static_forward_context.values():
        for cache in filter(torch.is_tensor, tree_leaves(getattr(layer, "kv_cache", None))):
            if cache.is_cuda and (storage := cache.untyped_storage()).nbytes():
                execution.withhold(storage.data_ptr(), storage.nbytes())
    return result


def install_in_forward_context(_forward_context: ModuleType) -> None:
    """vLLM runs every model and drafter within a forward context."""
    seams.around("simulator.forward_context", _entering)


@contextlib.contextmanager
def _entering(enter: Any, *arguments: Any, **options: Any) -> Iterator[None]:
    with enter(*arguments, **options), _within(_FORWARD):
        yield
