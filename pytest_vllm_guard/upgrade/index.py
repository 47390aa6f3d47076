"""Lists a package's releases, from the index that uv would use."""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from packaging.version import Version

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.upgrade import installer


def releases_between(package: str, oldest: str, newest: str) -> list[str]:
    """Leaves out both ends, pre-releases and what was yanked. The oldest comes first.

    uv has no command that lists them, so it is asked for the newest below each in turn.
    """
    found = [newest]
    with tempfile.TemporaryDirectory() as scratch:
        # With this, uv reads only the index's list, and fetches or builds no release.
        Path(scratch, "uv.toml").write_text(f'[[dependency-metadata]]\nname = "{package}"\n')
        while Version(found[-1]) > Version(oldest):
            found.append(_newest_below(package, found[-1], Path(scratch)))
    return found[-2:0:-1]


def _newest_below(package: str, release: str, folder: Path) -> str:
    (folder / "wanted.txt").write_text(f"{package}<{Version(release).public}")
    options = ["--no-deps", "--no-header", "--no-annotate", "--prerelease=disallow"]
    options += ["--resolution=highest", f"--python={sys.executable}"]
    options.append(f"--python-version={installer.PYTHON_OF_EVERY_RELEASE}")
    try:
        pinned = installer.uv("pip", "compile", "wanted.txt", *options, folder=folder)
    except SetupError as error:
        raise SetupError(
            f"the releases of {package} before {release} could not be listed; check the versions, "
            f"and uv's package index. {error}"
        ) from None
    return pinned.partition(f"{package}==")[2].split()[0]
