"""Executes only the Triton kernels that keep an engine's books.

Those are the ones that store integers, and the small ones that pass on settings such as a
temperature.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import torch

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import execution, ledger
from pytest_vllm_guard.simulator.torch import effort, unknowns
from pytest_vllm_guard.simulator.torch.shadows import shadow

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


def install() -> None:
    note_compilations()
    seams.around("triton.load", _loading)
    seams.around("triton.run", _running)


def note_compilations() -> None:
    seams.around("triton.create", _creating)


def _creating(create: Callable[..., None], kernel: Any, *arguments: Any, **options: Any) -> None:
    create(kernel, *arguments, **options)
    ledger.triton_functions[kernel.name] = getattr(kernel.src, "fn", None)
    ledger.note_compiled(kernel.name)


def _loading(load: Callable[[Any], None], kernel: Any) -> None:
    if kernel.module is not None:
        return
    load(kernel)
    if _stores_integers(kernel):
        _attach(kernel)


@functools.cache
def _attach(kernel: Any) -> None:
    ptx = kernel.asm["ptx"]
    if _UPDATES_A_SCALAR.search(_source_of(kernel)):
        # Every warp loads it, and one stores it. A GPU's warps nearly always win that race, but
        # the executor runs one warp to its end before the next.
        ptx = _STORE.sub(r"bar.sync 0;\n\g<0>", ptx)
    execution.attach_ptx(kernel.function, ptx.encode())
    if _TAKES_FLOATS.search(_source_of(kernel)):
        ledger.dispensable.add(kernel.name)


def _running(run: Callable[..., Any], function: Any, /, *positional: Any, **named: Any) -> Any:
    if not effort.runs_triton() or named["warmup"]:
        return run(function, *positional, **named)
    kernel = run(function, *positional, **named | {"warmup": True})
    tensors = [each for each in (*positional, *named.values()) if isinstance(each, torch.Tensor)]
    grid = named["grid"]
    is_light = _loads_little(kernel) and not callable(grid) and math.prod(grid) <= _LIGHT_GRID
    if _stores_integers(kernel):
        if is_light or not any(map(_has_many_floats, tensors)):
            return run(function, *positional, **named)
        unknowns.mark(filter(_holds_placeholders, tensors), f"the kernel {kernel.name}")
    elif is_light and all(map(effort.is_small, tensors)):
        kernel._init_handles()
        _attach(kernel)
        return run(function, *positional, **named)
    with execution.paused():
        return run(function, *positional, **named)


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
