"""Has plain torch do the documented work of kernels that we may not execute.

A contract checks what its kernel would read and write, and says nothing of the kernel itself.
"""

from __future__ import annotations

import importlib
import pkgutil
from types import ModuleType

from pytest_vllm_guard.simulator.contracts.contract import Contract


def every_contract() -> list[Contract]:
    """Each module of this package may list some in its CONTRACTS."""
    names = (f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__))
    modules = map(importlib.import_module, names)
    return [each for module in modules for each in getattr(module, "CONTRACTS", ())]


def install(_torch: ModuleType) -> None:
    for contract in every_contract():
        contract.install()
