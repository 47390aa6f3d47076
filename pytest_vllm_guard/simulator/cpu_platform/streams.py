"""Replaces CUDA's streams, events and transfers. All work is done as soon as it is queued."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

MEMORY_BYTES = 8 << 30


def _nothing(*_: Any, **__: Any) -> None:
    return None


class Event:
    __init__ = record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, _end: Event) -> float:
        return 0.0


class Stream:
    device = torch.device("cpu")
    cuda_stream = 0
    __init__ = __exit__ = wait_stream = wait_event = synchronize = _nothing

    def __enter__(self) -> Stream:
        return self

    def query(self) -> bool:
        return True

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def _unpinned(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Some callers pin memory without asking the platform whether it can."""

    @functools.wraps(factory)
    def allocate(*arguments: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        return factory(*arguments, **options)

    return allocate


class Generator(torch.Generator):  # type: ignore[misc]
    """The V1 runner rewinds a CUDA generator. Without that, a seed just gives other samples."""

    set_offset = _nothing

    def get_offset(self) -> int:
        return 0


@functools.cache
def install() -> None:
    stream = Stream()
    torch.Event = torch.cuda.Event = Event
    torch.Generator = Generator
    torch.Stream = torch.cuda.Stream = Stream
    for module in (torch.cuda, torch.accelerator):
        module.current_stream = lambda *_, **__: stream
        module.set_stream = module.synchronize = module.empty_cache = _nothing
    torch.cuda.stream = contextlib.nullcontext
    torch.accelerator.get_memory_info = lambda *_, **__: (MEMORY_BYTES, MEMORY_BYTES)
    torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor.clone()
    torch.Tensor.record_stream = _nothing
    for name in ("empty", "full", "tensor", "zeros"):
        setattr(torch, name, _unpinned(getattr(torch, name)))
    move = torch.Tensor.to

    def transfer(tensor: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        """Copies if `non_blocking` is set, as a host-device transfer never shares memory."""
        if options.get("non_blocking"):
            options["copy"] = True
        return move(tensor, *arguments, **options)

    torch.Tensor.to = transfer
