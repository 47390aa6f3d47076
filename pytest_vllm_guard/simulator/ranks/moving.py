"""Does the work of NCCL's calls among real ranks, with the data that the switch carries."""

from __future__ import annotations

import ctypes
import functools
from types import ModuleType
from typing import Any

import torch

from pytest_vllm_guard.simulator.cuda import execution, runtime
from pytest_vllm_guard.simulator.ranks import calls, link
from pytest_vllm_guard.simulator.torch.shadows import widened

# By ncclDataType_t and ncclRedOp_t.
_TYPES = (
    *(torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64),
    *(torch.float16, torch.float32, torch.float64, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
)
_REDUCTIONS = {
    "sum": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "avg": torch.add,
}


class _Call(ctypes.Structure):
    _fields_ = (  # as in native/collectives.cpp
        *((name, ctypes.c_char_p) for name in ("name", "communicator")),
        *((name, ctypes.c_int) for name in ("rank", "ranks")),
        *((name, ctypes.c_void_p) for name in ("source", "target")),
        *((name, ctypes.c_size_t) for name in ("read", "written")),
        *((name, ctypes.c_int) for name in ("type", "reduction", "peer")),
    )


def install(_torch: ModuleType) -> None:
    runtime.library().guard_move_with(_mover)


def bytes_of(tensor: torch.Tensor) -> bytes:
    return bytes(tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes())


def reduced(pieces: list[bytes], dtype: torch.dtype, reduction: str = "sum") -> torch.Tensor:
    """Every rank gets the same bits, since each goes through the ranks in their order."""
    parts = [torch.frombuffer(bytearray(each), dtype=dtype) for each in pieces]
    wide = map(widened, parts) if dtype.is_floating_point else iter(parts)
    result = functools.reduce(_REDUCTIONS[reduction], wide)
    return (result / len(parts) if reduction == "avg" else result).to(dtype)


def _move(given: Any, count: int) -> None:
    own = given[:count]
    try:
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            for call, pieces in zip(own, link.meet(*map(_described, own)), strict=True):
                if call.written:
                    ctypes.memmove(call.target, _result(call, pieces), call.written)
    except Exception as error:
        name = own[0].name.decode()
        execution.stop("declined", name, f"the CPU could not do the work of {name} ({error!r})")


def _described(call: _Call) -> calls.Call:
    name, everyone = call.name.decode(), tuple(range(call.ranks))
    size, data = max(call.read, call.written), ctypes.string_at(call.source, call.read)
    if name in ("ncclSend", "ncclRecv"):
        sends = name == "ncclSend"
        described = calls.transfer(call.communicator, call.rank, call.peer, sends, name, size)
        needs: tuple[int, ...] = () if sends else (0,)
    else:
        reduction = _reduction_of(call) if "Reduce" in name else None
        root = None if call.peer < 0 else call.peer
        terms = calls.terms_of(size, _TYPES[call.type], reduction, root)
        described = calls.Call(call.communicator, call.rank, call.ranks, name, terms)
        needs = everyone if name != "ncclBroadcast" else (call.peer,)
        needs = () if name == "ncclReduce" and call.rank != root else needs
    return described._replace(data=data, needs=needs, may_stay_open=True)


def _reduction_of(call: _Call) -> str:
    return list(_REDUCTIONS)[int(call.reduction)]


def _result(call: _Call, pieces: list[bytes]) -> bytes:
    if call.name in (b"ncclReduceScatter", b"ncclAlltoAll"):
        share = call.read // call.ranks
        pieces = [each[call.rank * share :][:share] for each in pieces]
    if b"Reduce" in call.name:
        return bytes_of(reduced(pieces, _TYPES[call.type], _reduction_of(call)))
    return b"".join(pieces)


_mover = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Call), ctypes.c_int)(_move)
