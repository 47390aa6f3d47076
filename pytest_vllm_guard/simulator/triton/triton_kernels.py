"""Lets Triton compile and launch as on a GPU, and executes the kernels that keep an engine's books.

Those are the ones that store integers, and the small ones that pass on settings such as a
temperature. The stand-in loads PTX, so ptxas can be left out.
"""

from __future__ import annotations

import functools
import math
import re
from types import ModuleType
from typing import Any

import torch
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction

from pytest_vllm_guard.simulator.cuda import execution, ledger
from pytest_vllm_guard.simulator.torch import effort, unknowns
from pytest_vllm_guard.simulator.torch.shadows import shadow
from pytest_vllm_guard.simulator.triton import autotuner

_TAKES_FLOATS = re.compile(r"tt\.func public.*(tt\.ptr<b?f|tensordesc)")
_STORES_INTEGERS = re.compile(r"tt\.(store|atomic\w+) .*tt\.ptr<i\d")
_LOADS_FLOATS = re.compile(r"tt\.load .* tensor<([\dx]+)x!tt\.ptr<b?f")
_UPDATES_A_SCALAR = re.compile(r"tt\.load (%\w+) : !tt\.ptr.*tt\.store \1,", re.DOTALL)
_STORE = re.compile(r"^\s*(@\S+ )?st\.global", re.MULTILINE)
_WORKS_ON_TILES = re.compile(r"tt\.dot|tensordesc")
# A light kernel picks out a few floats for each request, however large their tensors are.
_LIGHT_LOAD, _LIGHT_GRID = 256, 4096
# A row of logits is longer than this, and a kernel that reads one takes too long.
_LONGEST_ROW = 4096
_MOST_FLOATS = 1 << 20

_assemble = CUDABackend.make_cubin
_create, _load, _run = CompiledKernel.__init__, CompiledKernel._init_handles, JITFunction.run
_has_assembled = False


def install(_triton: ModuleType) -> None:
    autotuner.install()
    CUDABackend.make_cubin = _keep_as_ptx
    CompiledKernel.__init__, CompiledKernel._init_handles = _creating, _loading
    JITFunction.run = _running


def _keep_as_ptx(backend: Any, ptx: str, *arguments: Any) -> bytes:
    global _has_assembled
    if not _has_assembled:  # once is enough to show that Triton's ptxas knows this GPU
        _assemble(backend, ptx, *arguments)
        _has_assembled = True
    return ptx.encode() + b"\0"


def _creating(kernel: Any, *arguments: Any, **options: Any) -> None:
    _create(kernel, *arguments, **options)
    ledger.triton_names.add(kernel.name)
    ledger.note_compiled(kernel.name)


def _loading(kernel: Any) -> None:
    if kernel.module is not None:
        return
    _load(kernel)
    if _stores_integers(kernel):
        _attach(kernel)


@functools.cache
def _attach(kernel: Any) -> None:
    ptx = kernel.asm["ptx"]
    if _UPDATES_A_SCALAR.search(_source_of(kernel)):
        # Every warp loads it, and one stores it. A GPU's warps nearly always win that race, but
        # the executor runs one warp to its end before the next.
        ptx = _STORE.sub(r"bar.sync 0;\n\g<0>", ptx)
    execution.execute_at_every_launch(kernel.function, ptx)
    if _TAKES_FLOATS.search(_source_of(kernel)):
        ledger.dispensable.add(kernel.name)


def _running(function: Any, *positional: Any, **named: Any) -> Any:
    if not effort.runs_triton() or named["warmup"]:
        return _run(function, *positional, **named)
    kernel = _run(function, *positional, **named | {"warmup": True})
    tensors = [each for each in (*positional, *named.values()) if isinstance(each, torch.Tensor)]
    grid = named["grid"]
    is_light = _loads_little(kernel) and not callable(grid) and math.prod(grid) <= _LIGHT_GRID
    if _stores_integers(kernel):
        if is_light or not any(map(_has_many_floats, tensors)):
            return _run(function, *positional, **named)
        unknowns.mark(filter(_holds_placeholders, tensors), f"the kernel {kernel.name}")
    elif is_light and all(map(effort.is_small, tensors)):
        kernel._init_handles()
        _attach(kernel)
        return _run(function, *positional, **named)
    with execution.paused():
        return _run(function, *positional, **named)


def _source_of(kernel: Any) -> str:
    return str(kernel.asm.get("ttir") or kernel.asm["ttgir"])


@functools.cache
def _stores_integers(kernel: Any) -> bool:
    return bool(_STORES_INTEGERS.search(_source_of(kernel)))


@functools.cache
def _loads_little(kernel: Any) -> bool:
    source = _source_of(kernel)
    loads = (math.prod(map(int, shape.split("x"))) for shape in _LOADS_FLOATS.findall(source))
    return max(loads, default=1) <= _LIGHT_LOAD and not _WORKS_ON_TILES.search(source)


def _has_many_floats(tensor: torch.Tensor) -> bool:
    is_wide = tensor.dim() > 1 and tensor.size(-1) > _LONGEST_ROW
    return bool(tensor.is_floating_point() and (is_wide or tensor.numel() > _MOST_FLOATS))


def _holds_placeholders(tensor: torch.Tensor) -> bool:
    """A zero is a token as good as any, but a -1 waits for the kernel to replace it."""
    is_signed = tensor.is_cuda and effort.holds_indices(tensor) and tensor.is_signed()
    return bool(is_signed and 0 < tensor.numel() <= _MOST_FLOATS and shadow(tensor).max() < 0)
