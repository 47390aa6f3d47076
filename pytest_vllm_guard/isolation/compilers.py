"""Notices that a test is waiting for a compiler, or for a kernel's download."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

from pytest_vllm_guard.core.download_marker import DOWNLOADING

_COMPILERS = {"cc1", "cc1plus", "cicc", "ninja", "nvcc", "ptxas"}


def compiling(pid: int, descendants: list[psutil.Process], shared_cache: Path | None) -> str | None:
    """Names the file that is being compiled for this process, if there is one."""
    if own := _compilers(descendants):
        return _describe(own)
    # Under xdist, it may be asleep on the lock of a module that another worker is building.
    with contextlib.suppress(psutil.Error):
        if shared_cache and psutil.Process(pid).status() == psutil.STATUS_SLEEPING:
            others = [
                process
                for process in _compilers(list(psutil.process_iter()))
                if _works_in(process, shared_cache)
            ]
            if others:
                return f"{_describe(others)}, in another process"
    return None


def is_downloading(pid: int, descendants: list[psutil.Process]) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(each.name() == DOWNLOADING for each in (psutil.Process(pid), *descendants))
    return False


def _compilers(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.name() in _COMPILERS and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _works_in(process: psutil.Process, folder: Path) -> bool:
    try:
        return Path(process.cwd()).is_relative_to(folder.resolve())
    except psutil.Error:
        return False


def _describe(compilers: list[psutil.Process]) -> str:
    for process in compilers:
        with contextlib.suppress(psutil.Error):
            for word in process.cmdline():
                if word.endswith((".cu", ".c", ".cc", ".cpp", ".ptx")):
                    return Path(word).name
    return "a module"
