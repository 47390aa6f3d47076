"""Runs torch.distributed with most ranks absent. An absent rank is taken to answer as this one.

Every group has torch's fake backend, and each of its calls passes `_calling` on the way there.
The ranks that are present, one for each pipeline stage, do hear from one another.
"""

from __future__ import annotations

import ctypes
import functools
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.ranks import operators, post
from pytest_vllm_guard.simulator.torch import effort
from pytest_vllm_guard.simulator.torch.launched import tensors_in
from pytest_vllm_guard.simulator.torch.shadows import shadow

# The allowance for NCCL's memory was fitted with nothing charged for these.
_UNCHARGED = ("barrier", "recv_", "send")

_own_broadcasts: deque[torch.Tensor] = deque(maxlen=2)  # an object takes two: its size, and itself


@functools.cache
def use_the_fake_backend() -> None:
    """Whichever backend a group asks for, it needs no peer. This works on a real GPU too."""
    store = seams.get("ranks.store")

    def starting(start: Any, *_: Any, world_size: int = -1, rank: int = -1, **__: Any) -> None:
        start("fake", rank=rank, world_size=world_size, store=store())

    seams.around("ranks.world", starting)
    seams.around("ranks.groups", lambda new, ranks=None, *_, **__: new(ranks, backend="fake"))


def install(_torch: ModuleType) -> None:
    use_the_fake_backend()
    operators.intercept(_calling)


def enter(group_name: str, operation: str, size: int, *, connects: bool) -> None:
    """Takes a call of torch's to where NCCL's calls go too, in native/collectives.cpp."""
    names = (group_name.encode(), operation.encode())
    if runtime.library().guard_enter_collective(*names, ctypes.c_size_t(size), connects):
        raise torch.OutOfMemoryError("CUDA out of memory: NCCL could not allocate its buffers")


def _calling(name: str, group: Any, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
    """An operator takes its outputs, its inputs, the group, and then a peer or a reduction."""
    place, values = list(arguments).index("process_group"), list(arguments.values())
    inputs, result = tensors_in([values[place - 1]]), call()
    if group.size() > 1 and inputs and not inputs[0].is_meta:
        connects = inputs[0].is_cuda and name not in _UNCHARGED
        enter(group.group_name, name, sum(each.nbytes for each in inputs), connects=connects)
        if exchange := _EXCHANGES.get(name):
            members = tuple(dist.get_process_group_ranks(group))
            exchange(members, inputs[0], values[0 if place > 1 else 2])
    return result


def _reduce(members: post.Members, tensor: torch.Tensor, reduction: Any) -> None:
    """vLLM gathers by summing a table in which each rank has filled its own column."""
    is_sum = not hasattr(reduction, "op") or reduction.op() == int(dist.ReduceOp.SUM)
    if is_sum and effort.holds_indices(tensor) and tensor.shape[-1:] == (len(members),):
        table = shadow(tensor)
        own = table[..., members.index(dist.get_rank()), None].clone()
        if table.count_nonzero() == own.count_nonzero():
            table.copy_(own)


def _gather(members: post.Members, tensor: torch.Tensor, outputs: Any) -> None:
    post.tell(members, members, tensor)
    for rank, output in zip(members, outputs[0], strict=True):
        if post.is_present(rank):
            post.hear(rank, members, output)


def _meet(members: post.Members, *_: Any) -> None:
    nothing = torch.empty(0, device="cpu")
    _gather(members, nothing, [[nothing] * len(members)])


def _broadcast(members: post.Members, tensor: torch.Tensor, root: int) -> None:
    if members[root] == dist.get_rank():
        post.tell(members, members, tensor)
        if tensor.is_cpu:
            _own_broadcasts.append(tensor.clone())
    elif post.is_present(members[root]):
        post.hear(members[root], members, tensor)
    elif tensor.is_cpu:
        for own in _own_broadcasts:
            if (own.dtype, own.shape) == (tensor.dtype, tensor.shape):
                tensor.copy_(own)
                return
        raise post.absence_of(f"rank {members[root]}")


def _receive_from_any(*_: Any) -> None:
    raise post.absence_of("another rank")


_EXCHANGES: dict[str, Callable[[post.Members, torch.Tensor, Any], None]] = {
    "allgather_": _gather,
    "allreduce_": _reduce,
    "barrier": _meet,
    "broadcast_": _broadcast,
    "recv_": lambda members, tensor, peer: post.hear(members[peer], members, tensor),
    "recv_any_source_": _receive_from_any,
    "send": lambda members, tensor, peer: post.tell([members[peer]], members, tensor),
}
