"""Stands in for memory that all ranks map, so that vLLM's all-reduce backends stay on.

The real thing passes file descriptors between the ranks. Here one local buffer serves for all,
so among real ranks only a contract can do the work of a kernel that uses it.
"""

from __future__ import annotations

import ctypes
import functools
import math
from types import ModuleType
from typing import Any

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import execution, ledger, runtime
from pytest_vllm_guard.simulator.policy import policy

_MULTICAST_GRANULE = 512 << 20  # real start-ups show it, and FlashInfer rounds each buffer up to it

_library: Any = None


class _SharedBuffer:
    """Has the members of both torch's handle and FlashInfer's."""

    def __init__(self, tensor: torch.Tensor, ranks: int, rank: int) -> None:
        self.rank = rank
        self._tensor, self.world_size, self.mcast_device_memory = tensor, ranks, self
        self.buf_size = self.buffer_size = tensor.nbytes
        self.multicast_ptr = self.buffer_ptrs_dev = self.signal_pad_ptrs_dev = tensor.data_ptr()
        self.buffer_ptrs = self.signal_pad_ptrs = self.uc_ptrs = [tensor.data_ptr()] * ranks

    def get_buffer(self, _rank: int, shape: Any, dtype: Any, storage_offset: int = 0) -> Any:
        flat = self._tensor.view(-1).view(dtype)
        return flat[storage_offset : storage_offset + math.prod(shape)].view(shape)

    def get_buffer_ptrs_host(self) -> list[int]:
        return self.buffer_ptrs

    def get_usable_buffer_size(self) -> int:
        return int(self.buf_size)

    def get_multicast_ptr(self, *_: Any) -> int:
        return int(self.multicast_ptr)

    def barrier(self, *_: Any, **__: Any) -> None:
        if policy().ranks == "real":  # its caller goes on to read what the others wrote
            raise runtime.gap("the simulated ranks cannot read one another's symmetric memory")

    def lamport_initialize(self, *_: Any, **__: Any) -> None:
        pass

    get_buffer_ptrs_dev = get_unicast_ptr = get_multicast_ptr


def install_in_torch(_symmetric_memory: ModuleType) -> None:
    global _library
    _library = torch.library.Library("symm_mem", "IMPL")
    seams.replace("ranks.shared_buffers", _empty)
    seams.replace("ranks.rendezvous", _rendezvous)
    seams.replace("ranks.multicast", lambda *_: True)
    if policy().ranks == "real":
        seams.replace("ranks.fused_products", True)
    for name in seams.table()["ranks.shared_sums"].names:
        _library.m.impl(f"symm_mem::{name}", "CUDA", functools.partial(_reduce, name), False)


def _empty(*size: Any, dtype: Any = None, device: Any = None) -> torch.Tensor:
    """This memory lies outside torch's allocator, and is never given back."""
    described = torch.empty(*size, dtype=dtype, device="meta")
    if not (address := runtime.allocate(described.nbytes)):
        raise torch.OutOfMemoryError("CUDA out of memory: no room for memory that the ranks share")
    if policy().ranks == "real":
        execution.withhold(address, described.nbytes)
    gpu = torch.device("cuda", torch.cuda.current_device())
    memory = torch._C._construct_storage_from_data_pointer(address, gpu, described.nbytes)
    return torch.empty(0, dtype=dtype, device=gpu).set_(memory, 0, described.shape)


def _rendezvous(tensor: torch.Tensor, group: Any) -> _SharedBuffer:
    if isinstance(group, str):
        group = seams.get("ranks.group_by_name")(group)
    if policy().ranks == "real":
        torch.distributed.barrier(group)
    return _SharedBuffer(tensor, group.size(), group.rank())


def _reduce(name: str, tensor: torch.Tensor, _reduction: str, group_name: str) -> torch.Tensor:
    # This module is first imported while torch itself is, which is too early for that one.
    from pytest_vllm_guard.simulator.ranks import collectives

    collectives.enter(group_name, name, tensor.nbytes, connects=False)
    ledger.note_listed("symmetric memory", name)
    return tensor


class _AllocatedBuffer(_SharedBuffer):
    mapped = True

    def __init__(self, buf_size: int, group_size: int, group_rank: int, *_: Any, **__: Any) -> None:
        size = -(-buf_size // _MULTICAST_GRANULE) * _MULTICAST_GRANULE
        super().__init__(_empty(size, dtype=torch.uint8)[:buf_size], group_size, group_rank)


def install_in_flashinfer(_all_reduce: ModuleType) -> None:
    seams.replace("ranks.workspace", _AllocatedBuffer)


def install_in_mnnvl(_all_reduce: ModuleType) -> None:
    seams.replace("ranks.multicast_buffer", _AllocatedBuffer)
    seams.replace("ranks.multicast_memory", _AllocatedBuffer)


def install_in_cuda_python(bindings: ModuleType) -> None:
    """These bindings carry their own CUDA runtime, which only a real driver can start."""

    def copy(to: int, source: int, size: int, kind: int, stream: int) -> tuple[Any]:
        words = map(ctypes.c_void_p, (to, source, size, int(kind), int(stream)))
        return (bindings.cudaError_t(runtime.library().cudaMemcpyAsync(*words)),)

    seams.replace("ranks.copy", copy)
