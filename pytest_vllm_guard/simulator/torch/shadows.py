"""Gives the CPU a view of a tensor on the simulated GPU, whose own address the CPU cannot read."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pytest_vllm_guard.hardware.variables import is_batch_invariant
from pytest_vllm_guard.simulator.cuda.runtime import host_address

CPU = torch.device("cpu")
FP8_LARGEST = 448.0
_WIDE = torch.float64 if is_batch_invariant() else torch.float32


def shadow(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a CPU tensor over the same bytes. It is valid while the original lives."""
    if not tensor.is_cuda:
        return tensor
    return over_the_same_bytes(tensor, host_address(tensor.untyped_storage().data_ptr()))


def over_the_same_bytes(tensor: torch.Tensor, address: int) -> torch.Tensor:
    """The CPU has its storage at this address. The result does not keep that alive."""
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    if not (size := tensor.untyped_storage().nbytes()):
        return alias.new_empty(tensor.shape)
    memory = torch._C._construct_storage_from_data_pointer(address, CPU, size)
    alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj() or tensor.is_neg():  # views that torch evaluates lazily
        torch._C._set_conj(alias, tensor.is_conj())
        torch._C._set_neg(alias, tensor.is_neg())
    return alias


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """A GPU sums in fp32. The order of a CPU's sums depends on the batch, which fp64 hides."""
    return tensor if tensor.dtype == torch.float64 else tensor.to(_WIDE)


def to_fp8(values: torch.Tensor) -> torch.Tensor:
    """A GPU's conversion saturates, where that of some releases of torch gives NaN."""
    return values.clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn)


def as_array(tensor: torch.Tensor) -> NDArray[Any]:
    """Returns a NumPy view of an integer tensor. It is valid while the tensor lives."""
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(host_address(storage.data_ptr()))
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(
        tensor.shape, dtype, memory, tensor.storage_offset() * dtype.itemsize, strides
    )
