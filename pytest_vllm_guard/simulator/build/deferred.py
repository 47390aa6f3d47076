"""Builds and loads a source file that wrappers/nvcc.py put off, when its code is first called."""

from __future__ import annotations

import ctypes
import hashlib
import re
import subprocess
import sys
from pathlib import Path

from pytest_vllm_guard.core.symbols import full_names


def resolve(symbol: bytes, folder: bytes) -> int | None:
    """Returns the address of a mangled function, or None. A failed build prints its output."""
    name = symbol.decode()
    for part in _candidates(name, list(Path(folder.decode()).iterdir())):
        build = subprocess.run(
            ["ninja", "-f", part / "build.ninja"],
            cwd=part,
            capture_output=True,
            errors="replace",
            check=False,
        )
        if build.returncode:
            print(build.stdout, build.stderr, file=sys.stderr, flush=True)
            return None
        if function := getattr(ctypes.CDLL(str(part / "part.so")), name, None):
            return ctypes.cast(function, ctypes.c_void_p).value
    return None


def _candidates(symbol: str, parts: list[Path]) -> list[Path]:
    """wrappers/splitting_nvcc.py names a part for its symbol, or for its template's arguments."""
    if not any(part.name.startswith("cutlass_part") for part in parts):
        return sorted(parts, key=lambda part: -_likeness(symbol, part))
    arguments = re.findall(r"bfloat16|half|\b\d+\b", full_names([symbol])[0].partition("(")[0])
    names = (hashlib.sha256(symbol.encode()).hexdigest()[:16], "_".join(arguments))
    return [part for part in parts if part.name.removeprefix("cutlass_part_") in names]


def _likeness(symbol: str, part: Path) -> int:
    """Guesses whether a part has the symbol, to order the search. A wrong guess only costs time."""
    mask = re.search(r"MaskModeE(\d+)", symbol)
    same_mask = mask is not None and part.name.endswith(f"_mask_{mask[1]}")
    return same_mask + (("Ragged" in symbol) == ("ragged" in part.name))
