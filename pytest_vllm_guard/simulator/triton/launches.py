"""Gives Triton's launches to the simulated GPU, which refuses what a real one would.

Each kernel is compiled for the GPU's class. Its PTX is executed where that is asked for and
possible. Otherwise Triton's interpreter runs it.
"""

from __future__ import annotations

import math
import threading
from types import ModuleType
from typing import Any

import torch
from triton.runtime import JITFunction

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.simulator import budget
from pytest_vllm_guard.simulator.cuda import execution, runtime
from pytest_vllm_guard.simulator.policy import policy
from pytest_vllm_guard.simulator.triton import autotuner, compiler, from_ptx

_WORK_OF_AN_INTERPRETED_BLOCK = 1e8

# The interpreter changes Triton's language while it runs, which the compiler must not see.
_one_at_a_time = threading.RLock()


def install(_triton: ModuleType) -> None:
    JITFunction.run = _launch
    autotuner.install()
    compiler.install()


def _launch(kernel: Any, *positional: Any, grid: Any, warmup: bool, **named: Any) -> Any:
    __tracebackhide__ = True
    from pytest_vllm_guard.simulator.triton.interpreter import interpret

    given = dict(zip(kernel.arg_names, positional, strict=False))
    if len(given) < len(positional) or given.keys() & named.keys():
        kernel.signature.bind(*positional, **named)  # raises Python's own TypeError
    arguments = {**given, **named}
    with _one_at_a_time:
        if warmup:
            return compiler.compile_kernel(kernel, arguments)
        defaults = {each.name: each.default for each in kernel.params if each.has_default}
        size = tuple(map(int, grid({**defaults, **arguments}) if callable(grid) else grid))
        if 0 in size:
            return None
        _refuse_cpu_tensors(arguments)
        blocks = (*size, 1, 1)[:3]
        may_execute = execution.is_executing() and not execution.is_skipping()
        if may_execute and (compiled := from_ptx.launch(kernel, blocks, arguments)):
            return compiled
        needs = compiler.needs_of(kernel, arguments)
        with execution.paused():
            runtime.launch_compiled(kernel.fn.__name__, blocks, *needs)
        if not execution.is_skipping():
            if named.get("launch_cooperative_grid"):  # its first block would wait for ever
                raise NotChecked(
                    f"Triton's interpreter cannot run {kernel.fn.__name__}'s blocks at once"
                )
            if policy().budget:
                budget.spend(math.prod(size) * _WORK_OF_AN_INTERPRETED_BLOCK, kernel.fn.__name__)
            interpret(kernel, size, arguments)
    return None


def _refuse_cpu_tensors(arguments: dict[str, Any]) -> None:
    for name, value in arguments.items():
        if torch.is_tensor(value) and value.is_cpu and value.numel() and not value.is_pinned():
            raise ValueError(
                f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)"
            )
