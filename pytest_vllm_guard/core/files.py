"""Reads and writes the user's files."""

from __future__ import annotations

import os
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 that starts with a byte order mark."""
    import webencodings  # here, so that a run which does not use this plugin never waits for it

    try:
        content = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; check the path") from error
    text: str = webencodings.decode(content, webencodings.UTF8)[0]
    return text.replace("\r\n", "\n")


def writable(path: Path) -> Path:
    """Checks that a file can be written, so that a bad path fails before the work and not after."""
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
