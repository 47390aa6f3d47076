"""Reading and writing the user's files."""

from __future__ import annotations

import json
import os
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError


def encoding_of(start: bytes) -> str:
    """UTF-8, 16 or 32, by a byte order mark or by where the zeros are."""
    return json.detect_encoding(start)


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; check the path") from error
    return content.decode(encoding_of(content), errors="replace").replace("\r\n", "\n")


def writable(path: Path) -> Path:
    """Found out before the work, rather than after it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(
            f"cannot make {path.parent}: {error.strerror}; choose another path"
        ) from error
    if (path.exists() and not path.is_file()) or not os.access(path.parent, os.W_OK):
        raise SetupError(f"cannot write a file at {path}; choose another path")
    return path


def write_whole(path: Path, text: str) -> None:
    """Replaces the file in one step, so that a reader never sees half of it."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}; choose another path") from error
