"""Finds or installs a stack, and lets it import this package without being changed."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pytest_vllm_guard.core.cache import build_once, fingerprint
from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.suites import PACKAGE, SUITES, suites_root
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.upgrade import installer

_DISTRIBUTION = "pytest-vllm-guard"
_VERSION = re.compile(r"v?(\d+\.\d+(?:\.\d+)*(?:rc\d+|\.post\d+)?)")
_DESCRIBE = """
import importlib.metadata as m, json, platform
found = {d.name: d.version for d in reversed(list(m.distributions())) if d.name}
print(json.dumps([platform.python_version(), found]))
"""
_STATE = "from pytest_vllm_guard.core import code_state; print(code_state.state_of_stack())"


@dataclass(frozen=True)
class Stack:
    python: Path
    version: str
    """This is vLLM's version, or FlashInfer's where that is bisected."""
    overlay: Path
    """This folder has a copy of this package, and the dependencies that the stack lacks."""

    @functools.cached_property
    def state(self) -> str:
        """A checkout or a patch changes vLLM's files, and leaves its version as it is."""
        done = subprocess.run(
            [self.python, "-c", _STATE],
            cwd="/",
            env=self.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        return fingerprint(self.python, self.overlay, done.stdout.splitlines()[-1:])

    @property
    def command(self) -> list[str]:
        """Runs a script, because -m would import a `vllm` from the current folder."""
        return [str(self.python), str(self.overlay / "vllm_guard.py")]

    @property
    def variables(self) -> dict[str, str]:
        return {**os.environ, "PYTHONPATH": str(self.overlay), "PYTHONUNBUFFERED": "1"}


def parse(option: str, text: str) -> str | Path:
    """Reads an option's value as a vLLM version or as the path of a Python."""
    if version := _VERSION.fullmatch(text):
        return version[1]
    path = Path(text, "bin", "python") if Path(text).is_dir() else Path(shutil.which(text) or text)
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise SetupError(
            f"{option}: {text!r} is neither a vLLM version, such as 0.17.1, nor a Python's path"
        )
    return path.absolute()  # not resolved: a virtual environment's Python is a link


def prepare(source: str | Path, gpu: GpuTarget, say: Callable[[str], None]) -> Stack:
    if isinstance(source, str):
        source = installer.install(installer.Release("vllm", source), gpu, say)
    return stack_at(source)


def stack_at(python: Path, package: str = "vllm") -> Stack:
    python_version, installed = _describe(python)
    if package not in installed:
        lacking = f"{python} has no {installer.TITLES[package]}"
        raise SetupError(f"{lacking}; install it there, or give a version in its place")
    if tuple(map(int, python_version.split(".")[:2])) < (3, 10):
        raise SetupError(f"{python} is Python {python_version}; use one from 3.10 on")
    return Stack(python, installed[package], _overlay(python, python_version, installed))


def _describe(python: Path) -> tuple[str, dict[str, str]]:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    try:
        answer = subprocess.check_output(
            [python, "-c", _DESCRIBE],
            cwd="/",
            env=variables,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=120,
        )
        version, installed = json.loads(answer.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError):
        raise SetupError(
            f"{python} does not run as a Python from 3.10 on; check the path"
        ) from None
    return version, {canonicalize_name(name): number for name, number in installed.items()}


def _overlay(python: Path, python_version: str, installed: dict[str, str]) -> Path:
    ours = importlib.metadata.distribution(_DISTRIBUTION)
    missing = list(_missing(ours.requires or [], python_version, installed))
    files = _files_of_the_package()

    def build(folder: Path) -> None:
        for name, source in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / name)
        shutil.copyfile(PACKAGE / "__main__.py", folder / "vllm_guard.py")
        metadata = folder / f"{PACKAGE.name}-{ours.version}.dist-info"
        metadata.mkdir()
        for file in ("METADATA", "entry_points.txt"):
            (metadata / file).write_text(ours.read_text(file) or "", encoding="utf-8")
        if missing:
            _install_into(folder, python, missing, installed)

    contents = [(name, source.read_bytes()) for name, source in files.items()]
    key = fingerprint(python, python_version, sorted(installed.items()), ours.requires, contents)
    overlay = build_once(f"overlays/{key}", build)
    installer.delete_unreadable_bytecode(python, overlay)  # it is written after the build
    return overlay


def _missing(
    needed: list[str], python_version: str, installed: dict[str, str]
) -> Iterator[Requirement]:
    where = {"extra": "", "python_version": python_version.rpartition(".")[0]}
    for each in map(Requirement, needed):
        is_needed = each.marker is None or each.marker.evaluate(where)
        found = installed.get(canonicalize_name(each.name))
        if is_needed and not (found and each.specifier.contains(found, prereleases=True)):
            yield each


def _install_into(
    folder: Path, python: Path, missing: list[Requirement], installed: dict[str, str]
) -> None:
    """The overlay comes first on the path, so what it adds must match the stack's versions."""
    kept = installed.keys() - {canonicalize_name(each.name) for each in missing}
    pins = folder / "pins.txt"
    pins.write_text("".join(f"{name}=={installed[name]}\n" for name in kept))
    options = [f"--python={python}", f"--target={folder}", f"--constraint={pins}"]
    options.append("--link-mode=copy")  # damage to a hard link would reach the copy that uv keeps
    installer.uv("pip", "install", *options, *(f"{e.name}{e.specifier}" for e in missing))


def _files_of_the_package() -> dict[Path, Path]:
    """Maps each file's path in a wheel to its path here."""
    folders = {Path(): PACKAGE} | {Path(name): suites_root() / name for name in SUITES.values()}
    return {
        PACKAGE.name / place / source.relative_to(folder): source
        for place, folder in folders.items()
        for source in sorted(folder.rglob("*"))
        if source.is_file() and "__pycache__" not in source.parts
    }
