"""Does the work of a helper that vLLM's wheel has as machine code only, while kernels are executed.

vLLM's own launcher runs first. The substitute then gets the same arguments, by their names.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping

from pytest_vllm_guard import seams
from pytest_vllm_guard.simulator.cuda import execution, runtime
from pytest_vllm_guard.simulator.sources import has_source
from pytest_vllm_guard.simulator.torch.interception import Arguments, intercept

Substitutes = Mapping[str, Callable[..., None]]
"""The keys are operations' names, such as `_C::silu_and_mul`."""

_in_use: dict[str, Callable[..., None]] = {}


def replace(substitutes: Substitutes) -> None:
    if has_source():  # the helper itself can then be executed
        return
    for name in substitutes:
        _intercept(name)
    _in_use.update(substitutes)


@contextlib.contextmanager
def replacing(substitutes: Substitutes) -> Iterator[None]:
    """Outside of this, a test of such a helper itself is not checked. A real GPU needs none."""
    replace(substitutes if execution.is_executing() else {})
    try:
        yield
    finally:
        for name in substitutes:
            _in_use.pop(name, None)


@functools.cache
def _intercept(name: str) -> None:
    def call(launch: Callable[[], None], given: Arguments, _defaults: Arguments) -> None:
        is_replaced = name in _in_use and execution.is_executing()
        with execution.paused() if is_replaced else contextlib.nullcontext():
            launch()
        if is_replaced:
            _substitute(name, given)

    intercept(name, call)


def _substitute(name: str, arguments: Arguments) -> None:
    """An argument that the substitute does not take must be one that asks for nothing."""
    seams.note_use("simulator.vllm_helpers")
    given = {key: each for key, each in arguments.items() if each is not None and each is not False}
    try:
        inspect.signature(_in_use[name]).bind(**given)
        _in_use[name](**given)
    except (NotImplementedError, TypeError) as error:
        raise runtime.gap(f"we do not recognise the arguments of {name}: {error}") from error
