"""Copies vLLM or FlashInfer with a few lines changed. The installed package is never touched."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path


def _link(source: str, destination: str) -> None:
    # FlashInfer finds its headers from this file's real path, so a link would not do.
    if source.endswith("jit/env.py"):
        shutil.copy(source, destination)
    else:
        Path(destination).symlink_to(source)


def alter(python: str, folder: Path, package: str, file: str, old: str, new: str) -> dict[str, str]:
    """Returns the variables under which that Python imports the copy."""
    (path,) = _copy(python, folder, [f"{package}/{file}"])
    if old not in (source := path.read_text()):
        raise LookupError(f"{package}/{file} no longer has {old!r}; plant the fault anew")
    path.write_text(source.replace(old, new))
    return _variables(folder)


def patch(python: str, folder: Path, diff: Path) -> dict[str, str]:
    """The paths of `diff` begin with `b/` and an installed package's name."""
    _copy(python, folder, re.findall(r"^\+\+\+ b/(\S+)", diff.read_text(), re.MULTILINE))
    subprocess.run(["git", "apply", diff.absolute()], cwd=folder, check=True)
    return _variables(folder)


def _copy(python: str, folder: Path, files: list[str]) -> list[Path]:
    """Only these files are real, and the rest of their packages are links."""
    for package in {each.partition("/")[0] for each in files}:
        where = f"import importlib.util as u; print(u.find_spec({package!r}).origin)"
        installed = Path(subprocess.check_output([python, "-c", where], text=True)).parent
        shutil.copytree(str(installed), folder / package, copy_function=_link)
    paths = [folder / each for each in files]
    for path in paths:
        contents = path.read_bytes()
        path.unlink()
        path.write_bytes(contents)
    return paths


def _variables(folder: Path) -> dict[str, str]:
    search_path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": search_path, "PYTHONDONTWRITEBYTECODE": "1"}
