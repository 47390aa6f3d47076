"""Fingerprints files and installed code, which can change while no version number does."""

from __future__ import annotations

import os
import re
import sys
import zlib
from pathlib import Path

from pytest_vllm_guard.core.cache import fingerprint
from pytest_vllm_guard.core.files import MIB
from pytest_vllm_guard.core.suites import PACKAGE, SUITES, suites_root

_UNDER_TEST = ("vllm", "flashinfer")
_SOURCE = re.compile(r".*\.(py|c|cc|cpp|cu|cuh|h|hpp|inc|jinja|json|toml|so)")
# These are bytecode, and thousands of other projects' headers and prebuilt kernels.
_PASSED_OVER = {"__pycache__", "cutlass", "cccl", "spdlog", "cubins"}


def state_of_file(path: Path | str, most_bytes: int = MIB, heeds_time: bool = True) -> object:
    """A file of up to `most_bytes` is read. Of a larger one, the size and the time must do."""
    try:
        status = os.stat(path)  # noqa: PTH116
        if not 0 < status.st_size <= most_bytes:
            return status.st_size, status.st_size and heeds_time and status.st_mtime_ns
        with open(path, "rb") as file:  # noqa: PTH123
            return status.st_size, zlib.crc32(file.read())
    except OSError:
        return None


def state_of_sources(*folders: Path | str) -> str:
    """It is the same for another installation of the same files."""
    states = []
    for folder in folders:
        for parent, inner, names in os.walk(folder):
            inner[:] = sorted(set(inner) - _PASSED_OVER)
            states += [
                (name, state_of_file(f"{parent}/{name}", heeds_time=False))
                for name in sorted(filter(_SOURCE.fullmatch, names))
            ]
    return fingerprint(states)


def state_of_ours() -> str:
    return state_of_sources(PACKAGE, *(suites_root() / name for name in SUITES.values()))


def state_of_stack() -> str:
    """Covers the releases of all packages, and the files of those that are under test."""
    releases = {each.name for folder in sys.path for each in Path(folder).glob("*.dist-info")}
    folders = [folder for name in _UNDER_TEST for folder in _folders_of(name)]
    return fingerprint(sorted(releases), state_of_sources(*folders))


def _folders_of(package: str) -> list[str]:
    """Our own finder is not asked, since it would take this for an import and start a GPU."""
    finders = (each for each in sys.meta_path if not each.__module__.startswith(PACKAGE.name))
    found = next(filter(None, (each.find_spec(package, None) for each in finders)), None)
    return list(found.submodule_search_locations or ()) if found else []
