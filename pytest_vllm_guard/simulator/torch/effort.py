"""Decides what a rehearsal computes: the integers that steer an engine, and few floats.

Any other result stays zero, in pages that take no RAM.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from pytest_vllm_guard.simulator.cuda import execution

_INDEX_TYPES = {torch.bool, torch.int16, torch.int32, torch.int64, torch.uint32, torch.uint64}


class Limits(NamedTuple):
    """A tensor with more elements than these is not computed."""

    indices: int
    values: int
    runs_triton: bool


_BOOKKEEPING = Limits(1 << 27, 1 << 16, True)  # an image's mask has an integer for each pixel
_LOADING = Limits(1 << 16, 1 << 12, False)  # packed weights are integers too
_FORWARD = Limits(1 << 16, 1 << 4, False)  # what a model computes does not come back to the host


class _Thread(threading.local):
    limits = _BOOKKEEPING


_thread = _Thread()


def holds_indices(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _INDEX_TYPES


def is_small(tensor: torch.Tensor) -> bool:
    limits = _thread.limits
    return bool(tensor.numel() <= limits[tensor.dtype not in _INDEX_TYPES])


def may_be_read(tensor: torch.Tensor) -> bool:
    """Whether its stale bytes could reach the host, so that it must be zeroed if not computed."""
    return _thread.limits is not _FORWARD or is_small(tensor)


def is_loading() -> bool:
    return _thread.limits is _LOADING


def runs_triton() -> bool:
    return _thread.limits.runs_triton


@contextlib.contextmanager
def _within(limits: Limits) -> Iterator[None]:
    earlier, _thread.limits = _thread.limits, limits
    try:
        with execution.paused():
            yield
    finally:
        _thread.limits = earlier


def install_in_worker(gpu_worker: ModuleType) -> None:
    worker = gpu_worker.Worker
    load, make_cache = worker.load_model, worker.initialize_from_config

    @functools.wraps(load)
    def loading(*arguments: Any, **options: Any) -> Any:
        with _within(_LOADING):
            return load(*arguments, **options)

    @functools.wraps(make_cache)
    def making_cache(self: Any, *arguments: Any, **options: Any) -> Any:
        result = make_cache(self, *arguments, **options)
        # Kernels that zero or copy blocks see the cache as integers, and would fill our RAM.
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            for cache in filter(torch.is_tensor, tree_leaves(getattr(layer, "kv_cache", None))):
                if cache.is_cuda and (storage := cache.untyped_storage()).nbytes():
                    execution.withhold(storage.data_ptr(), storage.nbytes())
        return result

    worker.load_model, worker.initialize_from_config = loading, making_cache


def install_in_forward_context(forward_context: ModuleType) -> None:
    """vLLM runs every model and drafter within a forward context."""
    members = vars(forward_context)
    name = "override_forward_context"
    if name not in members:  # a release with one way to enter it
        name = "set_forward_context"
    enter = members[name]

    @contextlib.contextmanager
    def entering(*arguments: Any, **options: Any) -> Iterator[None]:
        with enter(*arguments, **options), _within(_FORWARD):
            yield

    members[name] = entering
