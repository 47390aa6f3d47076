"""run [kernel|engine] [pytest arguments]: the shipped suites, from any folder"""

from __future__ import annotations

import os
from pathlib import Path

import pytest

_SUITES = {"kernel": "kernel_tests", "engine": "engine_tests"}
_PACKAGE = Path(__file__).parents[1]


def main(arguments: list[str]) -> int:
    suites = list(_SUITES)
    if arguments and arguments[0] in _SUITES:
        suites, arguments = arguments[:1], arguments[1:]
    # A wheel has the suites inside the package; a checkout has them beside it.
    root = _PACKAGE if (_PACKAGE / _SUITES["kernel"]).is_dir() else _PACKAGE.parent
    # Neither the settings of the current folder's project nor a cache in a read-only place.
    settings = ["-c", os.devnull, f"--rootdir={root}", f"--confcutdir={root}"]
    settings += ["-o", f"cache_dir={Path.cwd() / '.pytest_cache'}"]
    return int(
        pytest.main([*settings, *(str(root / _SUITES[name]) for name in suites), *arguments])
    )
