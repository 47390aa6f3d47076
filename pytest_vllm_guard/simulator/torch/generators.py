"""Lets a CUDA generator decide what a CPU kernel draws. The numbers are not those of a GPU."""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_OFFSET_STEP = 4  # torch accepts only multiples of this
_drawing = threading.RLock()


def is_on_gpu(value: Any) -> bool:
    return isinstance(value, torch._C.Generator) and value.device.type == "cuda"


@contextlib.contextmanager
def drawing_from(arguments: Iterable[Any]) -> Iterator[None]:
    """Lends the CPU's default generator to the CUDA one among the arguments, or to the default.

    The CUDA generator's seed and offset fix the draw, so saving and restoring its state works.
    """
    torch.cuda.init()
    generator = next(filter(is_on_gpu, arguments), torch.cuda.default_generators[0])
    with _drawing:
        offset = generator.get_offset()
        generator.set_offset(offset + _OFFSET_STEP)
        earlier = torch.default_generator.get_state()
        # The CPU's generator uses only 32 bits of a seed.
        seed = zlib.crc32(f"{generator.initial_seed()} {offset}".encode())
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.default_generator.set_state(earlier)
