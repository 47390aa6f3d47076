"""Launches PTX on the card through its driver, with NumPy arrays as the GPU's memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p

import numpy as np

from pytest_vllm_guard.simulator.cuda.chance import NAN_WORD
from tests.support.executor_driver import TENSOR_MAP, TENSOR_MAP_MAGIC, Array, Job, address_of

_INVALID_PTX = 218
_COOPERATIVE, _CLUSTER = 2, 4
_ATTRIBUTE = struct.Struct("I4x3I52x")
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}


class InvalidPtx(Exception):
    """The driver's compiler refuses the module."""


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("libcuda.so.1")
    if status := driver.cuInit(0):
        raise RuntimeError(f"cuInit returned {status}")
    return driver


def _call(name: str, *arguments: object) -> None:
    status = getattr(_driver(), name)(*arguments)
    if status:
        raise (InvalidPtx if status == _INVALID_PTX else RuntimeError)(f"{name} returned {status}")


@functools.cache
def load(ptx: bytes) -> c_void_p:
    context, module = c_void_p(), c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), 0)
    _call("cuCtxSetCurrent", context)
    _call("cuModuleLoadData", byref(module), ptx)
    return module


def execute(job: Job, values: Array, arrays: dict[int, Array]) -> tuple[int, bytes]:
    """Does what the executor's function of this name does, for a launch that finishes."""
    function, values = c_void_p(), values.copy()
    _call("cuModuleGetFunction", byref(function), load(job.module), job.kernel)
    with contextlib.ExitStack() as cleanup:
        places = {index: c_uint64() for index in arrays}
        for index, place in places.items():
            _call("cuMemAlloc_v2", byref(place), c_size_t(arrays[index].nbytes))
            cleanup.callback(_call, "cuMemFree_v2", place)
            values[index] = place.value
        moved = {address_of(index): place.value for index, place in places.items()}
        for index, array in arrays.items():
            data = array.tobytes()
            if len(data) == TENSOR_MAP.size and TENSOR_MAP.unpack(data)[0] == TENSOR_MAP_MAGIC:
                data = _drivers_tensor_map(data, moved)
            if data.replace(struct.pack("I", NAN_WORD), b""):  # or else it counts as never written
                _call("cuMemcpyHtoD_v2", places[index], data, c_size_t(len(data)))
        _launch(function, job, values)
        for index, array in arrays.items():
            if array.flags.writeable:
                target = c_void_p(array.ctypes.data)
                _call("cuMemcpyDtoH_v2", target, places[index], c_size_t(array.nbytes))
    return 0, b""


def _launch(function: c_void_p, job: Job, values: Array) -> None:
    attributes = [_ATTRIBUTE.pack(_COOPERATIVE, job.is_cooperative, 0, 0)]
    if max(job.cluster) > 1:
        attributes.append(_ATTRIBUTE.pack(_CLUSTER, *job.cluster))
    listed = ctypes.create_string_buffer(b"".join(attributes))
    shape = (*job.grid, *job.block, job.shared_bytes)
    config = struct.pack("7IPPI4x", *shape, 0, ctypes.addressof(listed), len(attributes))
    pointers = values.ctypes.data + 8 * np.arange(len(values))
    _call("cuLaunchKernelEx", config, function, c_void_p(pointers.ctypes.data), None)
    _call("cuCtxSynchronize")


def _drivers_tensor_map(ours: bytes, moved: dict[int, int]) -> bytes:
    _, rank, address, *rest, swizzle, kind = TENSOR_MAP.unpack(ours)
    sizes, (_, *strides), box = rest[:5], rest[5:10], rest[10:]
    room = ctypes.create_string_buffer(2 * len(ours))
    aligned = c_void_p(ctypes.addressof(room) + -ctypes.addressof(room) % len(ours))
    _call(
        "cuTensorMapEncodeTiled",
        *(aligned, kind, rank, c_void_p(moved[address])),
        *((c_uint64 * 5)(*sizes), (c_uint64 * 4)(*strides), (c_uint32 * 5)(*box)),
        *((c_uint32 * 5)(1, 1, 1, 1, 1), 0, _SWIZZLES[swizzle], 0, 0),
    )
    return ctypes.string_at(aligned, len(ours))
