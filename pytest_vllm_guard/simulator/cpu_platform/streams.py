"""Replaces CUDA's streams, events and transfers. All work is done as soon as it is queued."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_vllm_guard import seams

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


def _unpinned(
    factory: Callable[..., Any], *given: Any, pin_memory: Any = None, **named: Any
) -> Any:
    """Some callers pin memory without asking the platform whether it can."""
    return factory(*given, **named)


def _transferring(move: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Copies if `non_blocking` is set, as a host-device transfer never shares memory."""
    if options.get("non_blocking"):
        options["copy"] = True
    return move(*arguments, **options)


class Generator(torch.Generator):  # type: ignore[misc]
    """The V1 runner rewinds a CUDA generator. Without that, a seed just gives other samples."""

    set_offset = _nothing

    def get_offset(self) -> int:
        return 0


@functools.cache
def install() -> None:
    stream = Stream()
    for module in (torch, torch.cuda):
        seams.replace("cpu.events", Event, on=module)
        seams.replace("cpu.streams", Stream, on=module)
    for module in (torch.cuda, torch.accelerator):
        seams.replace("cpu.current_stream", lambda *_, **__: stream, on=module)
        seams.replace("cpu.device_calls", _nothing, on=module)
    seams.replace("cpu.generators", Generator)
    seams.replace("cpu.within_a_stream", contextlib.nullcontext)
    seams.replace("cpu.memory", lambda *_, **__: (MEMORY_BYTES, MEMORY_BYTES))
    seams.replace("cpu.pinning", lambda tensor, *_, **__: tensor.clone())
    seams.replace("cpu.record_stream", _nothing)
    seams.around("cpu.factories", _unpinned)
    seams.around("cpu.transfers", _transferring)
