"""Lets Triton compile and launch as on a GPU, and decides what computes each kernel.

Its PTX is executed where that is asked for and possible. Otherwise Triton's interpreter runs it.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.simulator import budget
from pytest_vllm_guard.simulator.cuda import execution, runtime
from pytest_vllm_guard.simulator.policy import policy
from pytest_vllm_guard.simulator.triton import autotuner, compiler

_WORK_OF_AN_INTERPRETED_BLOCK = 1e8

# The interpreter changes Triton's language while it runs, which the compiler must not see.
_one_at_a_time = threading.RLock()
_only_interprets = contextvars.ContextVar("only_interprets", default=False)
_launched: set[Any] = set()


def install(_triton: ModuleType) -> None:
    autotuner.install()
    compiler.install()
    if policy().graphs == "replayed":  # the interpreter's work cannot be a node of a graph
        from pytest_vllm_guard.simulator.triton import steering

        steering.note_compilations()  # the stand-in executes all the PTX that it loads
    elif policy().compute == "all":
        seams.around("triton.run", _running)
        seams.around("triton.load", _loading)
    else:
        from pytest_vllm_guard.simulator.triton import steering

        steering.install()


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Within this, the interpreter runs every kernel. It has no warps, and so no races."""
    token = _only_interprets.set(True)
    try:
        yield
    finally:
        _only_interprets.reset(token)


def _loading(load: Callable[[Any], None], kernel: Any) -> None:
    if kernel.module is not None:
        return
    load(kernel)
    execution.attach_ptx(kernel.function, kernel.kernel)
    if kernel not in _launched:  # code that sizes its grid by registers loads it first
        kernel.n_spills, kernel.n_regs = compiler.count_spills_and_registers(kernel)


def _running(run: Callable[..., Any], function: Any, /, *positional: Any, **named: Any) -> Any:
    __tracebackhide__ = True
    with _one_at_a_time:
        kernel = run(function, *positional, **named | {"warmup": True})
        if named["warmup"]:
            return kernel
        _launched.add(kernel)
        runtime.audit_shared_memory(kernel.metadata.shared)
        may_execute = execution.is_executing() and not execution.is_skipping()
        if may_execute and not _only_interprets.get() and _is_executable(kernel):
            return run(function, *positional, **named)
        with execution.paused():
            run(function, *positional, **named)
        if not execution.is_skipping():
            _interpret(function, dict(zip(function.arg_names, positional, strict=False)), **named)
    return kernel


@functools.cache
def _is_executable(kernel: Any) -> bool:
    return kernel.metadata.num_ctas == 1 and execution.knows_all_of(kernel.kernel, kernel.name)


def _interpret(function: Any, given: dict[str, Any], /, grid: Any, **named: Any) -> None:
    __tracebackhide__ = True
    from pytest_vllm_guard.simulator.triton.interpreter import interpret

    name, arguments = function.fn.__name__, given | named
    defaults = {each.name: each.default for each in function.params if each.has_default}
    size = tuple(map(int, grid(defaults | arguments) if callable(grid) else grid))
    if 0 in size:
        return
    if named.get("launch_cooperative_grid"):  # its first block would wait for ever
        raise NotChecked(f"Triton's interpreter cannot run {name}'s blocks at once")
    if policy().budget:
        budget.spend(math.prod(size) * _WORK_OF_AN_INTERPRETED_BLOCK, name)
    interpret(function, size, arguments)
