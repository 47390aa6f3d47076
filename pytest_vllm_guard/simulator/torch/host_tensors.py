"""Keeps a worker's large tensors on the host from taking RAM before they are used."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import runtime

_LARGE = 1 << 20


class _Replacing(TorchFunctionMode, contextlib.ContextDecorator):  # type: ignore[misc]
    """torch.compile remembers torch's functions by their identity, so none may be patched."""

    def __init__(self, function: Any, replacement: Callable[..., Any]) -> None:
        super().__init__()
        self._function, self._replacement = function, replacement

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is self._function and not torch.compiler.is_compiling():
            func = self._replacement
        return func(*args, **(kwargs or {}))


def install_in_worker(gpu_worker: ModuleType) -> None:
    zeros, noise = _Replacing(torch.zeros, _lazy_zeros), _Replacing(torch.Tensor.uniform_, _filling)
    modes = {"init_device": zeros, "initialize_from_config": zeros, "load_model": noise}
    for name, mode in modes.items():
        seams.patch("simulator.worker", mode, on=gpu_worker.Worker, name=name)


def _lazy_zeros(*arguments: Any, **options: Any) -> torch.Tensor:
    """vLLM has a table of max_num_seqs by max_model_len tokens, which can be 40 GiB."""
    tensor = torch.empty(*arguments, **options)
    if not tensor.is_cpu or tensor.nbytes < _LARGE:
        return tensor.zero_()
    if not options.get("pin_memory"):
        return (
            torch.from_numpy(np.zeros(tensor.nbytes, np.uint8)).view(tensor.dtype).view_as(tensor)
        )
    runtime.clear(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _filling(weight: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    """vLLM's dummy loader may fill a whole model with random numbers on the host."""
    if weight.is_cpu and weight.nbytes >= _LARGE:
        return weight
    return weight.uniform_(*arguments, **options)
