"""Stands in for the rest of a server's machine, so that one process can judge a deployment."""

from __future__ import annotations

from typing import Any

import psutil

_PLENTY_OF_BYTES = 1 << 50


def ignore_this_machines_memory() -> None:
    """Some releases check --swap-space against RAM, and the server will run on another machine."""
    plenty = psutil.virtual_memory()._replace(total=_PLENTY_OF_BYTES, available=_PLENTY_OF_BYTES)
    psutil.virtual_memory = lambda: plenty


def join_absent_ranks(size: int) -> None:
    """Makes this process rank 0 of vLLM's world, over a fake torch backend that has no peers."""
    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from vllm.distributed import parallel_state

    torch.distributed.init_process_group("fake", rank=0, world_size=size, store=FakeStore())
    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda ranks=None, *_, **__: new_group(ranks, backend="fake")

    class Unconnected(parallel_state.GroupCoordinator):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            options.update(use_device_communicator=False, use_message_queue_broadcaster=False)
            super().__init__(**options)

    parallel_state.GroupCoordinator = Unconnected
    parallel_state._WORLD = parallel_state.init_world_group(list(range(size)), 0, "fake")
    parallel_state._NODE_COUNT = 1
