"""Lets vLLM read a deployment's cache of the hub without writing to it.

Even a look at the hub moves a cached model's `main`, and a server that runs offline follows that.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from filelock import FileLock

from pytest_vllm_guard.core.cache import cache_root, fingerprint
from pytest_vllm_guard.core.errors import SetupError


def view_of(cache: Path) -> Path:
    """Returns a cache of our own, in which each of that cache's files is a link to it."""
    view = cache_root() / "private" / f"hub-{fingerprint(os.path.realpath(cache))}"
    try:
        view.mkdir(parents=True, exist_ok=True)
        with FileLock(view.with_suffix(".lock")):
            for path in [each for each in view.rglob("*") if not os.path.exists(each)]:  # noqa: PTH110
                path.unlink()
            for source in cache.glob("models--*/**/*"):
                if os.path.isfile(source):  # noqa: PTH113  # Path raises for one that is not ours
                    _mirror(source, view / source.relative_to(cache))
    except OSError as error:
        raise SetupError(f"cannot mirror {cache} in {view} ({error}); mend that first") from error
    return view


def _mirror(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if {"refs", ".no_exist"} & {*target.parts}:  # the hub's client writes these in place
        shutil.copyfile(source, target)
    elif not (target.exists() or target.name.endswith(".incomplete")):
        target.symlink_to(source.absolute())
