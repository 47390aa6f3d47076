"""Lets Triton compile and launch as on a GPU, and has each kernel's PTX executed.

That happens even where other kernels are only logged, since host code reads what these write.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import execution, runtime
from pytest_vllm_guard.simulator.libraries import page_indices
from pytest_vllm_guard.simulator.policy import policy
from pytest_vllm_guard.simulator.triton import autotuner, compiler

# A launch may turn the PTX executor on and off, for all threads.
_one_at_a_time = threading.RLock()
_launched: set[Any] = set()


def install(_triton: ModuleType) -> None:
    autotuner.install()
    compiler.install()
    if policy().graphs == "replayed":
        from pytest_vllm_guard.simulator.triton import steering

        steering.note_compilations()  # the stand-in executes all the PTX that it loads
    elif policy().compute == "all":
        seams.around("triton.run", _running)
        seams.around("triton.load", _loading)
    else:
        from pytest_vllm_guard.simulator.triton import steering

        steering.install()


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
        if execution.is_skipping() or page_indices.stands_in_for(function, *positional):
            with execution.paused():
                return run(function, *positional, **named)
        if execution.is_executing() or policy().foreign:
            return run(function, *positional, **named)
        with execution.executing():
            run(function, *positional, **named)
        if ending := execution.take_ending():
            raise ending.error()
    return kernel
