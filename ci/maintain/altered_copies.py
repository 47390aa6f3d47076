"""Copies vLLM or FlashInfer with one line changed. The installed package is never touched."""

from __future__ import annotations

import os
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
    where = f"import importlib.util as u; print(u.find_spec({package!r}).origin)"
    installed = Path(subprocess.check_output([python, "-c", where], text=True)).parent
    source = (installed / file).read_text()
    if old not in source:
        raise LookupError(f"{package}/{file} no longer has {old!r}; plant the fault anew")
    shutil.copytree(str(installed), folder / package, copy_function=_link)
    (folder / package / file).unlink()
    (folder / package / file).write_text(source.replace(old, new))
    search_path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": search_path, "PYTHONDONTWRITEBYTECODE": "1"}
