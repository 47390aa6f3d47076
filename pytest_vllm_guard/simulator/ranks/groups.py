"""Has the switch compare the calls of torch.distributed. Their own backends then move the data."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.ranks import calls, link, operators
from pytest_vllm_guard.simulator.torch.launched import tensors_in

# In most calls, the first argument has one size on every rank. In these it is the second, or none.
_SIZED_BY_INPUT = ("gather_", "gather_into_tensor_", "reduce_scatter_")
_UNSIZED = ("alltoall_", "alltoall_base_", "barrier", "monitored_barrier_")
_REDUCTIONS = {
    int(value): name.lower() for name, value in dist.ReduceOp.RedOpType.__members__.items()
}

_names = weakref.WeakKeyDictionary[Any, str]()
_connected: set[Hashable] = set()


def install(_torch: ModuleType) -> None:
    operators.intercept(_calling)


def name_of(group: Any) -> str:
    """The first rank to ask names the group for all, since vLLM's own groups have no name."""
    if group not in _names:
        store = group.get_group_store()
        _names[group] = store.compare_set("vllm-guard", "", uuid.uuid4().hex).decode()
    return _names[group]


def _calling(name: str, group: Any, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
    tensors = tensors_in(arguments.values())
    if group.size() > 1 and tensors and not tensors[0].is_meta:
        described = _described(name, group, arguments, tensors[0])
        # NCCL's own calls are compared, but torch waits elsewhere while it first connects them.
        if tensors[0].is_cpu or (described.line, described.seat) not in _connected:
            _connected.add((described.line, described.seat))
            link.meet(described)
    return call()


def _described(name: str, group: Any, arguments: dict[str, Any], first: torch.Tensor) -> calls.Call:
    if name == "recv_any_source_":
        raise runtime.gap("the simulated ranks cannot receive from any source")
    sized = list(arguments.values())[name in _SIZED_BY_INPUT]
    size = sum(each.nbytes for each in tensors_in([sized]))
    line = (name_of(group), first.is_cpu)
    title = f"torch's {name.strip('_')}{' on the CPU' if first.is_cpu else ''}"
    if name in ("send", "recv_"):
        sends, tag = name == "send", first.is_cpu and arguments["tag"]
        peer = arguments["dst" if sends else "src"]
        return calls.transfer((line, tag), group.rank(), peer, sends, title, size)
    reduction = _REDUCTIONS[arguments["reduce_op"].op()] if "reduce_op" in arguments else None
    terms = calls.terms_of(size, first.dtype, reduction, arguments.get("root_rank"))
    return calls.Call(line, group.rank(), group.size(), title, "" if name in _UNSIZED else terms)
