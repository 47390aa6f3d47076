"""Finds the files of vLLM's `csrc/` that may have a kernel."""

from __future__ import annotations

import functools
import re
from pathlib import Path

_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".inl")
_OTHER_PLATFORMS = {"cpu", "rocm"}


@functools.cache
def _texts(csrc: Path) -> dict[Path, str]:
    paths = (path for path in sorted(csrc.rglob("*")) if path.suffix in _SUFFIXES)
    ours = (path for path in paths if _OTHER_PLATFORMS.isdisjoint(path.relative_to(csrc).parts))
    return {path: path.read_text(errors="replace") for path in ours}


def needs_cutlass(path: Path, csrc: Path) -> bool:
    """Whether the file includes a header of CUTLASS, itself or through other headers."""
    texts, found = _texts(csrc), [path]
    for each in found:  # the list grows as we go
        names = re.findall(r'#include\s+["<](.*)[">]', texts[each])
        if any(name.startswith(("cutlass/", "cute/")) for name in names):
            return True
        headers = (folder / name for folder in (each.parent, csrc) for name in names)
        found += [header for header in headers if header in texts and header not in found]
    return False


def files_for(kernel: str, csrc: Path) -> list[Path]:
    """Returns the `.cu` files that define a kernel of this name, or include one that does."""
    definition = re.compile(rf"__global__[^;{{]*?\b{re.escape(kernel)}\s*\(")
    texts = _texts(csrc)
    found = [path for path, text in texts.items() if kernel in text and definition.search(text)]
    for header in found:  # the list grows as we go
        if header.suffix != ".cu":
            included = re.compile(rf'#include\s+["<](.*/)?{re.escape(header.name)}[">]')
            found += [p for p, text in texts.items() if p not in found and included.search(text)]
    return [path for path in found if path.suffix == ".cu"]
