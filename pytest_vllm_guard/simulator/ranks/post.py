"""Carries tensors between the ranks that are present."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any, Protocol

import torch
import torch.distributed as dist

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.torch import effort
from pytest_vllm_guard.simulator.torch.shadows import shadow

Members = tuple[int, ...]


class Post(Protocol):
    ranks: list[int]

    def send(self, rank: int, message: Any) -> None: ...

    def receive(self) -> Any: ...


_post: Post | None = None
_unread: dict[tuple[int, Members], deque[Any]] = defaultdict(deque)


def use_post(post: Post) -> None:
    global _post
    _post = post


def is_present(rank: int) -> bool:
    return _post is not None and rank in _post.ranks and rank != dist.get_rank()


def absence_of(whom: str) -> Exception:
    return runtime.gap(f"vLLM waits to hear from {whom}, which a rehearsal does not run")


def tell(ranks: Iterable[int], members: Members, tensor: torch.Tensor) -> None:
    """Of a large tensor on the GPU, which was not computed, only the size is sent."""
    for rank in filter(is_present, ranks):
        assert _post
        contents = b""
        if tensor.numel() and (tensor.is_cpu or effort.is_small(tensor)):
            contents = shadow(tensor).contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        _post.send(rank, ((dist.get_rank(), members), (tensor.nbytes, contents)))


def hear(rank: int, members: Members, tensor: torch.Tensor) -> None:
    if not (_post and is_present(rank)):
        raise absence_of(f"rank {rank}")
    while not (waiting := _unread[rank, members]):
        channel, message = _post.receive()
        _unread[channel].append(message)
    size, contents = waiting.popleft()
    if size != tensor.nbytes:
        why = f"rank {rank} sent {size} bytes, and rank {dist.get_rank()} awaited {tensor.nbytes}"
        raise CheckFailed("ranks", why, "sizes")
    if contents:
        values = torch.frombuffer(bytearray(contents), dtype=tensor.dtype)
        shadow(tensor).copy_(values.view(tensor.shape))
