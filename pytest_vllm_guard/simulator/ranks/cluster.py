"""Lets vLLM do without the rest of a server's machine, so that one process can judge it."""

from __future__ import annotations

import os
from types import ModuleType
from typing import Any

import psutil

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.environment import count_variables

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_PLENTY_OF_BYTES = 1 << 50
_UNCONNECTED = {"use_device_communicator": False, "use_message_queue_broadcaster": False}


def ignore_this_machines_memory() -> None:
    """Some releases check --swap-space against RAM, and the server will run on another machine."""
    plenty = psutil.virtual_memory()._replace(total=_PLENTY_OF_BYTES, available=_PLENTY_OF_BYTES)
    seams.replace("ranks.host_memory", lambda: plenty)


def become_node(number: int, gpus: int) -> None:
    """vLLM tells nodes apart by their count of GPUs, and the shared memory that each can open."""
    os.environ[_VISIBLE] = count_variables(gpus)[_VISIBLE]  # torch has kept the runtime's count
    own = f"psm{number or ''}_"  # the first keeps Python's own names

    def opening(open_: Any, new: Any, name: str | None = None, *rest: Any, **options: Any) -> None:
        if name and name.startswith("psm") and not name.startswith(own):
            raise FileNotFoundError(name)
        open_(new, name, *rest, **options)

    seams.replace("ranks.segment_names", f"/{own}")
    seams.around("ranks.segments", opening)


def join_absent_ranks(size: int) -> None:
    """Makes this process rank 0 of vLLM's world, to build layers where no worker starts."""
    import torch
    from vllm.distributed.parallel_state import init_world_group

    from pytest_vllm_guard.simulator.ranks.collectives import use_the_fake_backend

    use_the_fake_backend()
    torch.distributed.init_process_group(rank=0, world_size=size)
    seams.around("ranks.communicators", lambda init, new, **kw: init(new, **kw | _UNCONNECTED))
    seams.replace("ranks.vllms_world", init_world_group(list(range(size)), 0, "fake"))
    seams.replace("ranks.nodes", 1)


def install_in_queues(_shm_broadcast: ModuleType) -> None:
    """A queue in shared memory would wait for its readers. Without one, vLLM uses the group."""
    seams.replace("ranks.queues", lambda *_, **__: None)


def install_in_sums(_utils: ModuleType) -> None:
    """vLLM's own sum trades partial sums with peers, who are not here to add their part."""
    import torch

    def summing(tensor: torch.Tensor, group: Any, *_: Any, **__: Any) -> torch.Tensor:
        torch.distributed.all_reduce(tensor, group=group)
        return tensor

    seams.replace("ranks.sums", summing)
