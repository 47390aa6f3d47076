"""Gives Triton's autotuner one configuration, since nothing can be timed on a simulated GPU."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from pytest_vllm_guard import seams


def install() -> None:
    seams.around("triton.configurations", _first_that_fits)
    seams.replace("triton.timings", lambda *_, **__: [0.0, 0.0, 0.0])


def install_in_inductor(_heuristics: ModuleType) -> None:
    seams.around("triton.inductors_tuner", _keeping_one)


def _keeping_one(create: Callable[..., None], tuner: Any, /, *given: Any, **named: Any) -> None:
    """Inductor's configurations differ only in how they divide the work."""
    create(tuner, *given, **named)
    if not tuner.custom_kernel:
        tuner.configs = tuner.configs[:1]


def _first_that_fits(prune: Callable[..., Any], tuner: Any, named: dict[str, Any]) -> list[Any]:
    """A real autotuner also passes over what does not compile or fit."""
    from triton.errors import TritonError

    configs: list[Any] = list(prune(tuner, named))
    limit = torch.cuda.get_device_properties(0).shared_memory_per_block_optin
    for config in configs:
        arguments = {**tuner.nargs, **named, **config.all_kwargs(), "warmup": True}
        try:
            if tuner.fn.run(**arguments).metadata.shared <= limit:
                return [config]
        except TritonError:
            continue
    return configs[:1]
