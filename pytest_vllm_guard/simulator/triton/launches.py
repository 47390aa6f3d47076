"""Gives Triton's launches to the simulated GPU, which refuses what a real one would."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from triton.runtime.interpreter import GridExecutor, InterpretedFunction

from pytest_vllm_guard.core.cache import fingerprint
from pytest_vllm_guard.simulator.cuda import execution, runtime
from pytest_vllm_guard.simulator.ops.shadows import shadows
from pytest_vllm_guard.simulator.triton import floats as triton_floats
from pytest_vllm_guard.simulator.triton import interpreter as triton_interpreter
from pytest_vllm_guard.simulator.triton.compiler import Variant, needs_of


@contextlib.contextmanager
def simulating(capability: tuple[int, int], interprets: bool) -> Iterator[None]:
    """Every kernel is compiled for this GPU. With `interprets`, it is run on the CPU too."""
    triton_interpreter.install()
    triton_floats.install()
    interpret = GridExecutor.__call__
    launches: list[tuple[Variant, tuple[int, ...]]] = []

    def run(kernel: Any, *positional: Any, **named: Any) -> None:
        arguments = {**dict(zip(kernel.arg_names, positional, strict=False)), **named}
        size = tuple(kernel.grid(arguments) if callable(kernel.grid) else kernel.grid)
        if 0 in size:
            return
        launches.append((_variant(kernel, arguments, capability), size))
        if interprets:
            tensors = {k: v for k, v in arguments.items() if isinstance(v, torch.Tensor)}
            with shadows(list(tensors.values())) as aliases:
                arguments.update(zip(tensors, aliases, strict=True))
                kernel.grid = size
                # It works in place here, and copying back would touch every page of the cache.
                kernel._restore_args_dev = lambda *_: None
                interpret(kernel, **arguments)

    GridExecutor.__call__ = run
    try:
        yield
    finally:
        GridExecutor.__call__ = interpret
    needs = needs_of([variant for variant, _ in launches])
    with execution.paused():
        for (variant, size), (threads, shared_memory) in zip(launches, needs, strict=True):
            runtime.launch_compiled(variant.name, (*size, 1, 1)[:3], threads, shared_memory)


def _variant(kernel: Any, arguments: dict[str, Any], capability: tuple[int, int]) -> Variant:
    """Triton also specialises on the values of integers. Here the first that come stand for all."""
    function = kernel.fn
    described = {k: v.dtype if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}
    variables = set(kernel.arg_names) - set(kernel.constexprs)
    deciding = {
        name: type(value) if name in variables and type(value) in (int, float) else value
        for name, value in described.items()
    }
    sources = _fingerprint_of_sources(function.__module__)
    key = fingerprint(triton.__version__, sources, function.__name__, deciding, capability)
    return Variant(function.__module__, function.__name__, described, capability, key)


@functools.cache
def _fingerprint_of_sources(module: str) -> str:
    """Of its file, and of those whose kernels it may call."""
    files, waiting = set[str](), [sys.modules[module]]
    while waiting:
        current = waiting.pop()
        if (file := inspect.getfile(current)) not in files:
            files.add(file)
            called = (v for v in vars(current).values() if type(v) is InterpretedFunction)
            waiting += [sys.modules[each.fn.__module__] for each in called]
    return fingerprint(*(Path(file).read_bytes() for file in sorted(files)))
