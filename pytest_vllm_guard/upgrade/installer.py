"""Installs a release of vLLM into our cache with uv, and installs it again if it is damaged."""

from __future__ import annotations

import importlib.metadata
import itertools
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from packaging.specifiers import SpecifierSet

from pytest_vllm_guard.core.cache import cache_root, remove
from pytest_vllm_guard.core.cache_entries import STACK_MARK, STACKS_LOCK, is_our_stack
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.files import writable
from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.toolkit import COMPILER_WHEELS, find_toolkit
from pytest_vllm_guard.upgrade import requirements, soundness

_OLDEST_PYTHON = "3.10"
_PYTHON_OF_EVERY_RELEASE = "3.12"
_VENV = ("venv", "--allow-existing")  # the folder has our mark
_IMAGE_SETTINGS = ("UV_OVERRIDE", "UV_COMPILE_BYTECODE")


def install(version: str, gpu: GpuTarget, say: Callable[[str], None]) -> Path:
    """Returns the Python of this release's stack."""
    folder = cache_root() / "stacks" / f"vllm-{version}"
    python, packages = folder / "bin" / "python", requirements.for_release(version)
    try:
        toolkit_is_ours = find_toolkit(gpu.capability).from_wheels
    except SetupError:
        toolkit_is_ours = True
    packages += [COMPILER_WHEELS] if toolkit_is_ours else []

    def install_anew(*options: str) -> None:
        remove(folder)
        try:
            folder.mkdir()
            (folder / STACK_MARK).touch()
            _make_environment(version, folder, *options)
            _install_release(version, *options, "--python", python, *packages)
        except BaseException:
            remove(folder)
            raise

    lock = folder.with_name(STACKS_LOCK)
    if not lock.exists():  # once it does, it speaks for the stacks beside it that have no mark
        _refuse_others(*folder.parent.glob("vllm-[0-9]*"))
    with FileLock(writable(lock)):
        if os.path.lexists(folder):
            _refuse_others(folder)
        else:
            say(f"installing vLLM {version}, about 10 GB, into {folder}")
            install_anew()
        delete_unreadable_bytecode(python, folder)
        if damaged := _inspect(python, "stack", folder):
            say(f"{damaged} is damaged; installing vLLM {version} again")
            install_anew("--no-cache")  # uv's own copy may be a hard link to the same file
        _install_release(version, "--python", python, *packages)  # quick if all is installed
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


def uv(*arguments: str | Path) -> None:
    from uv import find_uv_bin

    command = [find_uv_bin(), "--quiet", *arguments]
    # A project's overrides and sources, or the settings of vLLM's image, are not meant for a stack.
    variables = {name: value for name, value in os.environ.items() if name not in _IMAGE_SETTINGS}
    done = subprocess.run(
        command, cwd=cache_root(), env=variables, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise SetupError(f"uv says: {' '.join(fit_to_show(done.stderr).split())[-600:]}")


def _install_release(version: str, *arguments: str | Path) -> None:
    try:
        uv("pip", "install", *arguments)
    except SetupError as error:
        raise SetupError(f"vLLM {version} did not install; check the version. {error}") from None


def _make_environment(version: str, folder: Path, *options: str) -> None:
    """Uses our own Python if the release supports it. uv itself ignores an upper bound."""
    if chosen := os.environ.get("UV_PYTHON"):
        uv(*_VENV, "--python", chosen, folder)
        return
    supported = _supported_pythons(version, *options)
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
        f"vLLM {version} needs Python {supported}, and this is {platform.python_version()}; "
        f"install such a Python, and set UV_PYTHON to its path. {reason}"
    )


def _supported_pythons(version: str, *options: str) -> SpecifierSet:
    with tempfile.TemporaryDirectory(dir=cache_root() / "stacks") as scratch:
        _install_release(
            version,
            *(*options, "--python", sys.executable, f"--python-version={_PYTHON_OF_EVERY_RELEASE}"),
            *("--no-deps", "--target", scratch, f"vllm=={version}"),
        )
        (found,) = importlib.metadata.distributions(name="vllm", path=[scratch])
        return SpecifierSet(found.metadata["Requires-Python"] or "")
