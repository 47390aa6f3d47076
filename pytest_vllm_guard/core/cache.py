"""Locates our cache folder, and builds things in it safely."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import subprocess
import zlib
from collections.abc import Callable
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError

PARTS = {
    "modules": "FlashInfer's and Triton's kernels, compiled for a simulated GPU",
    "objects": "what nvcc and ptxas made, which environments with the same sources share",
    "sources": "the C++ kernels of vLLM's source distributions",
    "humming": "the PTX of Humming's small kernels",
    "stacks": "releases that `upgrade` or `bisect` installed",
    "overlays": "copies of this package for those stacks",
    "simulator": "the stand-in CUDA runtime",
    "executor": "the PTX executor",
    "tools": "compiler wrappers",
    "toolkits": "NVIDIA's wheels, laid out as a toolkit",
    "triton": "what earlier releases gave Triton in place of a driver",
    "crash-recorder": "the library that records a crash's stack traces",
    "fence": "the library that keeps a deployment's processes away from production",
    "private": "what stands in for a deployment's own caches",
    "witness": "that library, as earlier releases built it",
    "cpu-platform": "the engine suite's platform and caches",
    "models": "the tiny models and the miniatures",
    "deployments": "what `check --sweep` resolved",
    "results": "the records that `upgrade` may reuse, and how long its steps took",
    "gpu-locks": "how workers share GPUs",
}
"""We make these folders in the cache, and never delete anything else in it."""

INHERITED_VARIABLE = "GUARD_CACHE"
"""This names the cache in a process that must have no variable that vLLM would take for its own."""

CHECKSUMS = ".checksums"
_REMEDY = "set VLLM_GUARD_CACHE to another folder"
_COMPILERS = {"CC": ("cc", "C", "gcc"), "CXX": ("c++", "C++", "g++")}


def cache_root() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    chosen = os.environ.get("VLLM_GUARD_CACHE") or os.environ.get(INHERITED_VARIABLE)
    root = Path(chosen or base / "pytest-vllm-guard").absolute()
    if re.search(r"[\s:$'\"]", str(root)):
        raise SetupError(
            f"the cache path {str(root)!r} has a space, colon, quote or $, which LD_PRELOAD and "
            f"FlashInfer's build files cannot carry; {_REMEDY}"
        )
    return root


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def contents_of(folder: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(folder.iterdir()) if path.is_file()]


def build_once(name: str, build: Callable[[Path], None]) -> Path:
    """Returns a folder that `build` filled. It appears whole or not at all.

    If a file of it has since been changed or lost, it is built again.
    """
    folder = cache_root() / name
    if is_whole(folder):
        return folder
    from filelock import FileLock  # it imports asyncio, which every run would wait for

    draft = folder.with_name(f"{folder.name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f"{folder.name}.lock")):
            if not is_whole(folder):
                remove(draft)
                draft.mkdir()
                build(draft)
                _write_checksums(draft)
                remove(folder)
                draft.rename(folder)
    except OSError as error:
        raise SetupError(f"cannot build {folder} ({error}); {_REMEDY}") from error
    return folder


def remove(path: Path) -> None:
    """Removes whatever is at this path, if anything is."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _checksum(path: Path) -> int | str:
    return str(path.readlink()) if path.is_symlink() else zlib.crc32(path.read_bytes())


def _write_checksums(folder: Path) -> None:
    files = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    checksums = {str(path.relative_to(folder)): _checksum(path) for path in files}
    (folder / CHECKSUMS).write_text(json.dumps(checksums))


def is_whole(folder: Path) -> bool:
    try:
        checksums = json.loads((folder / CHECKSUMS).read_bytes())
        return all(_checksum(folder / name) == value for name, value in checksums.items())
    except (OSError, ValueError, AttributeError):
        return False


def run_compiler(variable: str, *arguments: str | Path) -> None:
    """Runs the compiler that `variable` names. `variable` is CC or CXX."""
    default, language, package = _COMPILERS[variable]
    compiler = shutil.which(os.environ.get(variable, default))
    if compiler is None:
        raise SetupError(
            f"found no {language} compiler; install {package}, or set {variable} to one that exists"
        )
    result = subprocess.run([compiler, *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[-1])
        raise SetupError(f"{compiler} failed ({reason}); set {variable} to a working compiler")
