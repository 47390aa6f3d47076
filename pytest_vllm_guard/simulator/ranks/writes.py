"""Carries what a rank's copy engine writes into another rank's memory, as a pipeline's does."""

from __future__ import annotations

import ctypes
import os
import struct
from types import ModuleType

from pytest_vllm_guard.simulator.cuda import runtime
from pytest_vllm_guard.simulator.ranks import link
from pytest_vllm_guard.simulator.ranks.calls import Call

_ADDRESS = struct.Struct("Q")


def install(_torch: ModuleType) -> None:
    runtime.library().guard_pass_writes_with(_sender, _receiver)


def _meet(call: Call) -> list[bytes]:
    try:
        return link.meet(call)[0]
    except Exception as error:  # it cannot pass through the runtime
        runtime.gap(f"{call.name} could not be carried ({error!r})")
        return []


def _send(owner: int, address: int, source: int, size: int) -> None:
    data = _ADDRESS.pack(address) + ctypes.string_at(source, size)
    name = "a write to another rank's memory"
    _meet(Call(owner, 0, 2, name, "", data, may_stay_open=True, is_transfer=True))


def _receive() -> bool:
    pieces = _meet(Call(os.getpid(), 1, 2, "cuStreamWaitValue64", "", needs=(0,), is_transfer=True))
    for data in pieces:
        (address,), written = _ADDRESS.unpack_from(data), data[_ADDRESS.size :]
        ctypes.memmove(runtime.host_address(address), written, len(written))
    return bool(pieces)


_sender = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    _send
)
_receiver = ctypes.CFUNCTYPE(ctypes.c_bool)(_receive)
