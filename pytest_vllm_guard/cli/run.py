"""The shipped suites, from any folder: run [kernel|engine] [pytest arguments]."""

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
    # Neither the settings of the current folder's project nor a cache in a read-only place.
    settings = ["-c", os.devnull, f"--rootdir={root}", f"--confcutdir={root}"]
    settings += ["-o", f"cache_dir={Path.cwd() / '.pytest_cache'}"]
    return int(pytest.main([*settings, *(str(root / SUITES[name]) for name in suites), *arguments]))
