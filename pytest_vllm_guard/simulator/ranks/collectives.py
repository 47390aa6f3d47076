"""Runs torch.distributed with most ranks absent. An absent rank is taken to answer as this one.

The ranks that are present, one for each pipeline stage, do hear from one another.
"""

from __future__ import annotations

import functools
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from types import ModuleType
from typing import Any, NoReturn, Protocol

import torch
import torch.distributed as dist

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.torch import allowance, effort
from pytest_vllm_guard.simulator.torch.shadows import shadow

_COLLECTIVES = (
    *(
        "all_gather",
        "all_gather_into_tensor",
        "all_gather_single",
        "all_reduce",
        "all_to_all_single",
    ),
    *("broadcast", "gather", "reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"),
)


class Post(Protocol):
    """Carries messages between the ranks that are present."""

    ranks: list[int]

    def send(self, rank: int, message: Any) -> None: ...

    def receive(self) -> Any: ...


class _Done:
    def wait(self, *_: Any, **__: Any) -> bool:
        return True

    is_completed = wait


_post: Post | None = None
_unread: dict[Hashable, deque[Any]] = defaultdict(deque)
_last_broadcast = b""
_connected: set[str] = set()
_start, _new_group, _all_reduce = dist.init_process_group, dist.new_group, dist.all_reduce


def install(_torch: ModuleType) -> None:
    vars(dist).update(
        init_process_group=_starting,
        new_group=lambda ranks=None, *_, **__: _new_group(ranks, backend="fake"),
        all_gather_object=_gathering_objects,
        all_reduce=_reducing,
        barrier=_meeting,
        broadcast=_broadcasting,
        broadcast_object_list=_broadcasting_objects,
        **dict.fromkeys(("send", "isend"), _sending),
        recv=_receiving,
        irecv=lambda *arguments, **options: (_receiving(*arguments, **options), _Done())[1],
    )
    dist.ProcessGroup.recv = _receiving_directly
    for name in filter(vars(dist).__contains__, _COLLECTIVES):
        vars(dist)[name] = _connecting(vars(dist)[name])


def install_in_vllms_queues(shm_broadcast: ModuleType) -> None:
    """A queue in shared memory would wait for its readers. Without one, vLLM uses the group."""
    shm_broadcast.MessageQueue.create_from_process_group = staticmethod(lambda *_, **__: None)


def install_in_vllms_sums(utils: ModuleType) -> None:
    """This function trades partial sums with peers, who are not here to add their part."""

    def summing(tensor: torch.Tensor, group: Any, *_: Any, **__: Any) -> torch.Tensor:
        dist.all_reduce(tensor, group=group)
        return tensor

    if hasattr(utils, "cpu_all_reduce_"):
        vars(utils)["cpu_all_reduce_"] = summing


def use_post(post: Post) -> None:
    global _post
    _post = post


def _starting(*_: Any, world_size: int = -1, rank: int = -1, **__: Any) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    _start("fake", rank=rank, world_size=world_size, store=FakeStore())


def _connecting(collective: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(collective)
    def connected(*arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            values = (*arguments, *options.values())
            group = next((each for each in values if isinstance(each, dist.ProcessGroup)), None)
            is_on_gpu = any(isinstance(each, torch.Tensor) and each.is_cuda for each in values)
            if is_on_gpu and group and group.size() > 1 and group.group_name not in _connected:
                _connected.add(group.group_name)
                allowance.charge_for_a_process_group()
        return collective(*arguments, **options)

    return connected


def _reducing(tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, **options: Any) -> Any:
    """vLLM gathers by summing a table in which each rank has filled its own column."""
    size = dist.get_world_size(group)
    if op == dist.ReduceOp.SUM and effort.holds_indices(tensor) and tensor.shape[-1:] == (size,):
        table = shadow(tensor)
        own = table[..., dist.get_rank(group), None].clone()
        if table.count_nonzero() == own.count_nonzero():
            table.copy_(own)
            return _Done()
    return _all_reduce(tensor, op, group, **options)


def _global(rank: int | None, group: Any, in_group: int | None) -> int:
    return _members(group)[in_group or 0] if rank is None else rank


def _is_present(rank: int) -> bool:
    return _post is not None and rank in _post.ranks and rank != dist.get_rank()


def _tell(ranks: Iterable[int], group: Any, message: Any) -> None:
    for rank in filter(_is_present, ranks):
        assert _post
        _post.send(rank, ((dist.get_rank(), _members(group)), message))


def _hear(rank: int, group: Any) -> Any:
    assert _post
    while not (waiting := _unread[rank, _members(group)]):
        channel, message = _post.receive()
        _unread[channel].append(message)
    return waiting.popleft()


def _members(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))


def _packed(tensor: torch.Tensor) -> tuple[int, bytes | None]:
    if tensor.is_cuda and not effort.is_small(tensor):
        return tensor.nbytes, None
    return tensor.nbytes, shadow(tensor).contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _unpack(tensor: torch.Tensor, rank: int, group: Any) -> None:
    size, contents = _hear(rank, group)
    if size != tensor.nbytes:
        message = (
            f"rank {rank} sent {size} bytes, and rank {dist.get_rank()} awaited {tensor.nbytes}"
        )
        raise CheckFailed("ranks", message, "sizes")
    if contents:
        values = torch.frombuffer(bytearray(contents), dtype=tensor.dtype)
        shadow(tensor).copy_(values.view(tensor.shape))


def _meeting(group: Any = None, *_: Any, **__: Any) -> _Done:
    _tell(_members(group), group, None)
    for rank in filter(_is_present, _members(group)):
        _hear(rank, group)
    return _Done()


def _gathering_objects(objects: list[Any], obj: Any, group: Any = None) -> None:
    own, members = pickle.dumps(obj), _members(group)
    _tell(members, group, own)
    objects[:] = [pickle.loads(_hear(r, group) if _is_present(r) else own) for r in members]


def _sending(
    tensor: Any,
    dst: int | None = None,
    group: Any = None,
    tag: int = 0,
    group_dst: int | None = None,
) -> _Done:
    _tell([_global(dst, group, group_dst)], group, _packed(tensor))
    return _Done()


def _receiving(
    tensor: Any,
    src: int | None = None,
    group: Any = None,
    tag: int = 0,
    group_src: int | None = None,
) -> int:
    rank = _global(src, group, group_src)
    if not _is_present(rank):
        raise runtime.gap(f"vLLM waits to hear from rank {rank}, which a rehearsal does not run")
    _unpack(tensor, rank, group)
    return rank


def _receiving_directly(*_: Any) -> NoReturn:
    raise runtime.gap("vLLM waits to hear from a rank that a rehearsal does not run")


def _broadcasting(
    tensor: Any,
    src: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> _Done:
    rank = _global(src, group, group_src)
    if _is_present(rank):
        _unpack(tensor, rank, group)
    elif rank == dist.get_rank() and _post:
        _tell(_members(group), group, _packed(tensor))
    return _Done()


def _broadcasting_objects(
    objects: list[Any],
    src: int | None = None,
    group: Any = None,
    device: Any = None,
    group_src: int | None = None,
) -> None:
    global _last_broadcast
    rank = _global(src, group, group_src)
    if rank == dist.get_rank():
        _last_broadcast = pickle.dumps(objects)
        _tell(_members(group), group, _last_broadcast)
    else:
        objects[:] = pickle.loads(_hear(rank, group) if _is_present(rank) else _last_broadcast)
