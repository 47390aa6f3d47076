"""Finds the kernel families. Adding a folder beside this file is all that it takes to add one."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from pathlib import Path
from typing import Any

from pytest_vllm_guard.kernels.protocol import KernelCase, KernelFamily


@functools.cache
def families() -> tuple[KernelFamily, ...]:
    found = pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}.")
    return tuple(importlib.import_module(each.name).FAMILY for each in found if each.ispkg)


def family_of(case: object) -> KernelFamily | None:
    return next((each for each in families() if isinstance(case, each.case_type)), None)


def facts_of(case: KernelCase) -> dict[str, Any]:
    """Adds the kernel family's name, so its known bugs never explain another family's failures."""
    family = family_of(case)
    return {"kernel_family": family.name if family else type(case).__name__, **case.facts()}
