"""Finds out whether /dev/shm has the room that a vLLM configuration needs.

A container has 64 MiB unless it is given more.
"""

from __future__ import annotations

import inspect
import math
import shutil
from dataclasses import dataclass
from typing import Any

from pytest_vllm_guard import seams

SUBJECT = "/dev/shm"

_MIB = 1 << 20


@dataclass(frozen=True)
class Segment:
    size: int
    purpose: str
    is_enforced: bool
    """vLLM refuses to start without the room. Otherwise it gets a SIGBUS once the room is used."""

    def __str__(self) -> str:
        return f"vLLM needs {self.size / _MIB:,.0f} MiB of /dev/shm for {self.purpose}"

    def shortage(self, free: int | None = None, owner: str = "") -> str | None:
        """Says what is lacking and how to get it. By default, the room is this machine's."""
        free = shutil.disk_usage(SUBJECT).free if free is None else free
        if free > self.size:
            return None
        enough = math.ceil(self.size / (1 << 30)) + 1
        size = f"{free / _MIB:,.0f} MiB"
        return (
            f"{self}, and {f'{owner} has {size}' if owner else f'{size} are free'}; give the "
            f"container --shm-size={enough}g or --ipc=host, or a pod an emptyDir of medium Memory "
            "there"
        )


def largest_segment(config: Any) -> Segment | None:
    """Segments take room only as they are written, so vLLM asks for room for each alone."""
    parallel, transfer = config.parallel_config, config.kv_transfer_config
    if parallel.distributed_executor_backend not in ("mp", "uni"):
        return None  # under Ray, the workers may be on other machines
    nodes = getattr(parallel, "nnodes_within_dp", 1)
    segments = [*_of_workers(parallel, nodes), *_of_offloading(transfer, nodes)]
    return max(segments, key=lambda segment: segment.size, default=None)


def _of_workers(parallel: Any, nodes: int) -> list[Segment]:
    from vllm import envs

    if parallel.distributed_executor_backend != "mp":
        return []
    queue = _defaults(seams.get("hardware.queue"))
    chunk = envs.VLLM_MQ_MAX_CHUNK_BYTES_MB * _MIB
    if nodes == 1:  # each worker then answers through a queue
        chunk = max(chunk, queue["max_chunk_bytes"])
    is_enforced = seams.find("hardware.queue_check") is not None
    segments = [Segment(chunk * queue["max_chunks"], "a queue to its workers", is_enforced)]
    if nodes == 1 and getattr(parallel, "enable_shm_tensor_arena", False):
        arena = _defaults(seams.get("hardware.arena"))
        segments.append(Segment(arena["slot_bytes"] * arena["n_slots"], "its tensor arena", True))
    return segments


def _of_offloading(transfer: Any, nodes: int) -> list[Segment]:
    if not transfer or transfer.kv_connector != "OffloadingConnector":
        return []
    size = transfer.kv_connector_extra_config.get("cpu_bytes_to_use")
    if not size or not seams.find("hardware.offloading"):
        return []
    is_enforced = seams.find("hardware.offloading_check") is not None
    return [Segment(int(size) // nodes, "the offloaded KV cache", is_enforced)]


def _defaults(function: Any) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}
