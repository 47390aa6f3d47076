"""Finds a seam's target in the installed release."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from pytest_vllm_guard.core.errors import HarnessError
from pytest_vllm_guard.seams.notes import note
from pytest_vllm_guard.seams.rows import Seam, table


class BrokenSeam(HarnessError):
    """The installed release lacks what a row of the table names."""


def describe_break(seam: Seam) -> str:
    lacked = " or ".join(seam.places) + (f" with {', '.join(seam.names)}" if seam.names else "")
    return f"This release breaks our seam {seam.id}: it has no {lacked}"


def broken(seam: Seam) -> BrokenSeam:
    """The note outlasts a library that swallows the error."""
    note("broken", seam.id)
    return BrokenSeam(describe_break(seam))


def resolve(place: str) -> Any:
    """Returns None if the module or the attribute does not exist."""
    module, _, path = place.partition(":")
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return None
    names = filter(None, path.split("."))
    return functools.reduce(lambda owner, name: getattr(owner, name, None), names, found)


def find(seam_id: str) -> Any:
    """Returns the target, or None on a release that need not have it."""
    seam = table()[seam_id]
    found = next((each for each in map(resolve, seam.places) if each is not None), None)
    if found is None and seam.is_required:
        raise broken(seam)
    return found


def get(seam_id: str) -> Any:
    if (found := find(seam_id)) is None:
        raise broken(table()[seam_id])
    return found
