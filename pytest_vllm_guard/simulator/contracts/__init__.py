"""Has plain torch do the documented work of kernels that we may not execute.

A contract checks what its kernel would read and write, and says nothing of the kernel itself.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Iterable
from types import ModuleType

from pytest_vllm_guard.seams.kernel_roles import Part
from pytest_vllm_guard.simulator.contracts.contract import Contract, asked_for
from pytest_vllm_guard.simulator.policy import policy


def every_contract() -> list[Contract]:
    """Each module of this package may list some in its CONTRACTS."""
    names = (f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__))
    modules = map(importlib.import_module, names)
    return [each for module in modules for each in getattr(module, "CONTRACTS", ())]


def install(_torch: ModuleType) -> None:
    for contract in every_contract():
        contract.install()


def in_force(parts: Iterable[Part]) -> contextlib.AbstractContextManager[None]:
    """Within this, these parts have their contracts, whatever the policy says."""
    for part in () if policy().contracts else parts:
        _install_those_of(part)
    return asked_for()


@functools.cache
def _install_those_of(part: Part) -> None:
    for contract in every_contract():
        if contract.role == part:
            contract.install()
