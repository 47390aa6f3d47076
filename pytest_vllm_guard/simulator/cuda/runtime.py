"""Calls the stand-in runtime that is loaded in this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.simulator.build import deferred

_resolver = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)(deferred.resolve)


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(None)
    if not hasattr(loaded, "guard_take_log"):
        raise HarnessError("the stand-in CUDA runtime is not loaded in this process")
    loaded.guard_take_log.restype = ctypes.c_char_p
    loaded.guard_pause.restype = loaded.guard_has_stopped.restype = ctypes.c_bool
    loaded.guard_is_paused.restype = ctypes.c_bool
    loaded.guard_steps_left.restype = ctypes.POINTER(ctypes.c_double)
    loaded.guard_count_launches.restype = ctypes.c_uint64
    loaded.guard_count_executed.restype = ctypes.c_uint64
    loaded.guard_swap_executor.restype = ctypes.c_void_p
    loaded.guard_host_address.restype = ctypes.c_void_p
    loaded.guard_host_address.argtypes = [ctypes.c_void_p]
    loaded.guard_clear.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    loaded.guard_is_capturing.restype = loaded.guard_allow_for.restype = ctypes.c_bool
    loaded.guard_work_is_late.restype = ctypes.c_bool
    loaded.guard_count_delayed.restype = ctypes.c_uint64
    loaded.guard_count_allowance.restype = ctypes.c_size_t
    loaded.guard_tally.restype = ctypes.c_char_p
    loaded.guard_set_resolver(_resolver)
    return loaded


def host_address(device_pointer: int) -> int:
    return int(library().guard_host_address(device_pointer) or 0)


def allocate(size: int) -> int | None:
    """Returns None if the GPU has no room."""
    pointer = ctypes.c_void_p()
    library().cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size or 1))
    return pointer.value


def clear(device_pointer: int, size: int) -> None:
    library().guard_clear(device_pointer, size)


@contextlib.contextmanager
def scarce_clusters() -> Iterator[None]:
    """Within this, the GPU says that it can hold only one cluster of blocks at a time."""
    library().guard_set_scarce_clusters(True)
    try:
        yield
    finally:
        library().guard_set_scarce_clusters(False)


def audit_shared_memory(size: int) -> None:
    """Logs a refusal if no kernel may have so much. Triton finds that out without asking."""
    library().guard_audit_shared_memory(size)


def count_launches() -> int:
    return int(library().guard_count_launches())


def tally() -> str:
    """Returns a line for each kernel that has been launched, as native/tally.cpp writes them."""
    return str(library().guard_tally().decode(errors="replace"))


def allow_forks(allowed: bool) -> None:
    """torch forbids CUDA in a fork of a process that has used it. The stand-in survives one."""
    if allowed:
        library().guard_hold_fork_handlers()
    else:
        library().guard_release_fork_handlers()


def count_executed() -> int:
    return int(library().guard_count_executed())


def gap(message: str, code: str = "simulator") -> HarnessError:
    """Logs it too, so the test learns of it from a child process, or if the error is caught."""
    line = " ".join(message.split())
    library().guard_report_gap(f"{code}\t{line}".encode(errors="replace"))
    return HarnessError(message)
