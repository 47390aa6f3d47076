"""Charges the simulated GPU for memory that a real one spends outside torch's allocator.

docs/trials.md says which real start-ups these figures were fitted to.
"""

from __future__ import annotations

import ctypes
from types import ModuleType

import torch

from pytest_vllm_guard.simulator.cuda import runtime

_KIB, _MIB = 1 << 10, 1 << 20

_CONTEXT = 520 * _MIB
_KERNEL = 5 * _MIB
"""CUDA loads a prebuilt kernel's whole module at its first launch."""
_COMMUNICATOR = 100 * _MIB
_CONNECTIONS = 250 * _MIB
"""NCCL allocates these at a communicator's first collective."""
_GRAPH = 128 * _KIB
_GRAPH_NODE = 11 * _KIB


def install(_torch: ModuleType) -> None:
    rates = (_KERNEL, _COMMUNICATOR, _CONNECTIONS, _GRAPH, _GRAPH_NODE)  # as in allowance.h
    runtime.library().guard_set_rates((ctypes.c_size_t * len(rates))(*rates))
    charge(_CONTEXT)


def charged_bytes() -> int:
    return int(runtime.library().guard_count_allowance())


def charge(size: int) -> None:
    if not runtime.library().guard_allow_for(ctypes.c_size_t(size)):
        raise torch.OutOfMemoryError("CUDA out of memory: NCCL could not allocate its buffers")
