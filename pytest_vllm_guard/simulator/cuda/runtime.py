"""Python's handle on the stand-in runtime that is preloaded into this process."""

from __future__ import annotations

import ctypes
import functools
import os
from collections import defaultdict
from collections.abc import Sequence

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.simulator.build import deferred
from pytest_vllm_guard.simulator.cuda.log import DeviceLog, Launch

_resolver = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)(deferred.resolve)


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(None)
    if not hasattr(loaded, "guard_take_log"):
        raise HarnessError("the stand-in CUDA runtime is not loaded in this process")
    loaded.guard_take_log.restype = ctypes.c_char_p
    loaded.guard_take_ending.restype = ctypes.c_char_p
    loaded.guard_count_launches.restype = ctypes.c_uint64
    loaded.guard_swap_executor.restype = ctypes.c_void_p
    loaded.guard_host_address.restype = ctypes.c_void_p
    loaded.guard_host_address.argtypes = [ctypes.c_void_p]
    loaded.guard_set_resolver(_resolver)
    return loaded


def stop_preloading() -> None:
    """A child process would get the runtime without our torch operations, and compute nothing."""
    others = os.environ.get("LD_PRELOAD", "").split(os.pathsep)
    os.environ["LD_PRELOAD"] = os.pathsep.join(p for p in others if "libcuda.so.1" not in p)


def host_address(device_pointer: int) -> int:
    return int(library().guard_host_address(device_pointer))


def clear(device_pointer: int, size: int) -> None:
    library().cudaMemset(ctypes.c_void_p(device_pointer), 0, ctypes.c_size_t(size))


def set_scarce_clusters(scarce: bool) -> None:
    library().guard_set_scarce_clusters(ctypes.c_bool(scarce))


def launch_compiled(name: str, grid: Sequence[int], threads: int, shared_memory: int) -> None:
    """For a kernel that no library has registered."""
    library().guard_launch_compiled(name.encode(), *grid, threads, shared_memory)


def count_launches() -> int:
    return int(library().guard_count_launches())


def take_log() -> DeviceLog:
    entries = defaultdict(list)
    for line in library().guard_take_log().decode(errors="replace").splitlines():
        kind, _, text = line.partition("\t")
        entries[kind].append(text)
    return DeviceLog(
        launches=tuple(map(_parse_launch, entries["launch"])),
        refusals=tuple(entries["refused"]),
        unmodelled=tuple(entries["unmodelled"]),
        estimated_occupancy=tuple(entries["estimated"]),
        asked_about_clusters=bool(entries["clusters"]),
    )


def forget_probes() -> None:
    """A library that starts up probes for features, and copes with a refusal."""
    take_log()
    library().cudaGetLastError()


def _parse_launch(text: str) -> Launch:
    kernel, origin, grid, block, shared_memory = text.split("\t")
    return Launch(kernel, origin, _parse_size(grid), _parse_size(block), int(shared_memory))


def _parse_size(text: str) -> tuple[int, int, int]:
    x, y, z = map(int, text.split("x"))
    return x, y, z
