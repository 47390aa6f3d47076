"""Names each row of the table of seams that the installed stack breaks, and exits with 1 if any.

Usage: $(ci/stack vllm-0.36.0) -m ci.maintain.check_seams [START OF AN ID ...]
"""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from pytest_vllm_guard import seams
from pytest_vllm_guard.seams.rows import Seam
from pytest_vllm_guard.seams.targets import resolve
from pytest_vllm_guard.simulator import activate


def problem_of(seam: Seam) -> str | None:
    """A row of a package that the stack lacks has no problem."""
    installed = [place for place in seam.places if _folders_of(place)]
    if not installed or not seam.is_required:
        return None
    judge = _problem_of_message if seam.form == "message" else _problem_of_target
    problems = [judge(seam, place) for place in installed]
    return "; ".join(map(str, problems)) if all(problems) else None


def _folders_of(place: str) -> list[Path]:
    found = importlib.util.find_spec(re.split("[.:/]", place)[0])
    folders = found and (found.submodule_search_locations or [str(found.origin)])
    return [Path(folder).parent for folder in folders or ()]


def _problem_of_message(seam: Seam, place: str) -> str | None:
    files = (file for folder in _folders_of(place) for file in folder.glob(place))
    is_there = any(seam.source.encode() in file.read_bytes() for file in files)
    return None if is_there else f"{place} does not say {seam.source!r}"


def _problem_of_target(seam: Seam, place: str) -> str | None:
    module, _, path = place.partition(":")
    above, _, last = (path, "", "") if seam.names or not path else path.rpartition(".")
    if (owner := resolve(f"{module}:{above}")) is None:
        return f"there is no {place}"
    if absent := [name for name in seam.names or [last] if name and not _has(owner, name)]:
        return f"{module}:{above} has no {', '.join(absent)}"
    parameters = inspect.signature(resolve(place)).parameters if seam.takes else {}
    absent = [name for name in seam.takes if name not in parameters]
    return f"{place} does not take {', '.join(absent)}" if absent else None


def _has(owner: Any, name: str) -> bool:
    """A field of an instance shows only in the source of its class, or of what sets it up."""
    if hasattr(owner, name):
        return True
    if inspect.isfunction(owner):
        return bool(re.search(rf"\b{name}\b", inspect.getsource(owner)))
    for kind in getattr(owner, "__mro__", ()):
        with contextlib.suppress(OSError, TypeError):  # it is written in C
            if re.search(rf"self\.{name}\b|^    {name}:", inspect.getsource(kind), re.MULTILINE):
                return True
    return False


def main() -> int:
    activate("h100")
    chosen = [row for row in seams.table().values() if row.id.startswith((*sys.argv[1:],) or "")]
    problems = {}
    for row in chosen:
        try:
            problems[row.id] = problem_of(row)
        except Exception as error:
            problems[row.id] = repr(error)
    for seam_id, problem in problems.items():
        if problem:
            print(f"broken: {seam_id}: {problem}")
    print(f"{len(chosen)} seams were checked.")
    return any(problems.values())


if __name__ == "__main__":
    sys.exit(main())
