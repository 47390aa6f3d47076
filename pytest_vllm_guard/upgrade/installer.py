"""Installs a release of vLLM or FlashInfer into our cache with uv, and again if it is damaged."""

from __future__ import annotations

import functools
import importlib.metadata
import itertools
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock
from packaging.specifiers import SpecifierSet

from pytest_vllm_guard.core.cache import cache_root, remove
from pytest_vllm_guard.core.cache_entries import STACK_MARK, STACK_NAME, STACKS_LOCK, is_our_stack
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import writable
from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.toolkit import COMPILER_WHEELS, find_toolkit
from pytest_vllm_guard.upgrade import requirements, soundness

TITLES = {"vllm": "vLLM", "flashinfer-python": "FlashInfer"}
STACK_GB = 10
BORROWED_MARK = ".vllm-guard-borrowed"

_lock_at = functools.cache(FileLock)
_OLDEST_PYTHON = "3.10"
PYTHON_OF_EVERY_RELEASE = "3.12"
_VENV = ("venv", "--allow-existing")  # the folder has our mark
_IMAGE_SETTINGS = ("UV_OVERRIDE", "UV_COMPILE_BYTECODE")


class Release(NamedTuple):
    package: str
    version: str

    def __str__(self) -> str:
        return f"{TITLES[self.package]} {self.version}"

    @property
    def folder(self) -> Path:
        return cache_root() / "stacks" / f"{TITLES[self.package].lower()}-{self.version}"


def stacks_lock() -> BaseFileLock:
    """A process that holds it may take it again."""
    lock = cache_root() / "stacks" / STACKS_LOCK
    if not lock.exists():  # once it does, it speaks for the stacks beside it that have no mark
        _refuse_others(*(each for each in lock.parent.glob("*") if STACK_NAME.match(each.name)))
    return _lock_at(writable(lock))


def install(
    release: Release, gpu: GpuTarget, say: Callable[[str], None], wheels: Path | None = None
) -> Path:
    """Returns the Python of this release's stack.

    With `wheels`, which uv takes for its cache, a new stack is only borrowed. Without, it stays.
    """
    folder = release.folder
    python, packages = folder / "bin" / "python", requirements.for_release(*release)
    cache = [f"--cache-dir={wheels}"] if wheels else []
    try:
        toolkit_is_ours = find_toolkit(gpu.capability).from_wheels
    except SetupError:
        toolkit_is_ours = True
    packages += [COMPILER_WHEELS] if toolkit_is_ours else []

    def install_anew(is_borrowed: bool, *options: str) -> None:
        remove(folder)
        try:
            folder.mkdir()
            (folder / STACK_MARK).touch()
            if is_borrowed:
                (folder / BORROWED_MARK).touch()
            _make_environment(release, folder, *options)
            _install_release(release, *options, "--python", python, *packages)
        except BaseException:
            remove(folder)
            raise

    with stacks_lock():
        if not os.path.lexists(folder):
            say(f"installing {release}, about {STACK_GB} GB, into {folder}")
            install_anew(bool(wheels), *cache)
        _refuse_others(folder)
        if not wheels:
            remove(folder / BORROWED_MARK)
        delete_unreadable_bytecode(python, folder)
        if damaged := _inspect(python, "stack", folder):
            say(f"{damaged} is damaged; installing {release} again")
            # uv's own copy may be a hard link to the same file.
            install_anew((folder / BORROWED_MARK).exists(), "--no-cache")
        _install_release(release, *cache, "--python", python, *packages)  # quick if all is there
    return python


def _refuse_others(*stacks: Path) -> None:
    for folder in itertools.filterfalse(is_our_stack, stacks):
        raise SetupError(
            f"{folder} is no stack that we installed, so it is left as it is; give its path in "
            "place of a version, move it, or set VLLM_GUARD_CACHE to another folder"
        )


def delete_unreadable_bytecode(python: Path, folder: Path) -> None:
    _inspect(python, "bytecode", folder)


def _inspect(python: Path, what: str, folder: Path) -> str:
    command: list[str | Path] = [python, "-I", "-B", soundness.__file__, what, folder]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return str(python)


def uv(*arguments: str | Path, folder: Path | None = None) -> str:
    from uv import find_uv_bin

    command = [find_uv_bin(), "--quiet", *arguments]
    # A project's overrides and sources, or the settings of vLLM's image, are not meant for a stack.
    variables = {name: value for name, value in os.environ.items() if name not in _IMAGE_SETTINGS}
    done = subprocess.run(
        command,
        cwd=folder or cache_root(),
        env=variables,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        raise SetupError(f"uv says: {' '.join(fit_to_show(done.stderr).split())[-600:]}")
    return done.stdout


def _install_release(release: Release, *arguments: str | Path) -> None:
    try:
        uv("pip", "install", "--only-binary=vllm", *arguments)  # its build would take hours
    except SetupError as error:
        raise SetupError(f"{release} did not install; check the version. {error}") from None


def _make_environment(release: Release, folder: Path, *options: str) -> None:
    """Uses our own Python if the release supports it. uv itself ignores an upper bound."""
    if chosen := os.environ.get("UV_PYTHON"):
        uv(*_VENV, "--python", chosen, folder)
        return
    supported = _supported_pythons(release, *options)
    if supported.contains(platform.python_version(), prereleases=True):
        uv(*_VENV, "--python", sys.executable, folder)
        return
    request = ("--python", str(supported & f">={_OLDEST_PYTHON}"), folder)
    # uv's own Pythons come first, as a distribution's spare one may lack the headers for Triton.
    for preference in ("only-managed", "system"):
        try:
            uv(*_VENV, f"--python-preference={preference}", *request)
            return
        except SetupError as error:
            reason = error
    raise SetupError(
        f"{release} needs Python {supported}, and this is {platform.python_version()}; "
        f"install such a Python, and set UV_PYTHON to its path. {reason}"
    )


def _supported_pythons(release: Release, *options: str) -> SpecifierSet:
    with tempfile.TemporaryDirectory(dir=cache_root() / "stacks") as scratch:
        _install_release(
            release,
            *(*options, "--python", sys.executable, f"--python-version={PYTHON_OF_EVERY_RELEASE}"),
            *("--no-deps", "--target", scratch, "==".join(release)),
        )
        (found,) = importlib.metadata.distributions(name=release.package, path=[scratch])
        return SpecifierSet(found.metadata["Requires-Python"] or "")
