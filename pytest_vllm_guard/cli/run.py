"""Runs the shipped suites from any folder: run [kernel|engine] [pytest arguments]."""

from __future__ import annotations

import os
from pathlib import Path

import pytest

from pytest_vllm_guard.core.suites import SUITES, suites_root


def main(arguments: list[str]) -> int:
    suites = list(SUITES)
    if arguments and arguments[0] in SUITES:
        suites, arguments = arguments[:1], arguments[1:]
    root = suites_root()
    # Ignore the current project's settings, and keep the cache out of a read-only install.
    settings = ["-c", os.devnull, f"--rootdir={root}", f"--confcutdir={root}"]
    settings += ["-o", f"cache_dir={Path.cwd() / '.pytest_cache'}"]
    return int(pytest.main([*settings, *(str(root / SUITES[name]) for name in suites), *arguments]))
