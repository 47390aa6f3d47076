"""Reads and writes the user's files."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError

MIB = 1 << 20


def read_text(path: Path | int, most_bytes: int = MIB) -> str:
    """Reads UTF-8, or UTF-16 that starts with a byte order mark. It refuses a larger file.

    A number is the descriptor of a stream.
    """
    import webencodings  # here, so that a run which does not use this plugin never waits for it

    content, name = bytearray(), "the input" if isinstance(path, int) else path
    try:
        with open(path, "rb", closefd=name is path) as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe or a device
            while size <= most_bytes and (piece := file.read(MIB)):
                content += piece
                size = max(size, len(content))
    except OSError as error:
        raise SetupError(f"cannot read {name}: {error.strerror}; check the path") from error
    if size > most_bytes:
        raise SetupError(
            f"{name} is larger than the limit of {most_bytes / MIB:g} MiB; "
            "check that it is the file that you meant"
        )
    text: str = webencodings.decode(bytes(content), webencodings.UTF8)[0]
    return text.replace("\r\n", "\n")


def writable(path: Path) -> Path:
    """Checks that a file can be written, so that a bad path fails before the work and not after."""
    try:
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} exists and is no plain file; choose another path")
        _write_draft(path, "\n").unlink()
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # now that its folder exists, this fails for a name that is too long
    except OSError as error:
        raise cannot_write(path, error) from error
    return path


def write_whole(path: Path, text: str) -> None:
    """Replaces the file in one step, so that a reader never sees half of it."""
    try:
        _write_draft(path, text).replace(real(path))
    except OSError as error:
        raise cannot_write(path, error) from error


def _write_draft(path: Path, text: str) -> Path:
    draft = real(path).with_name(f".vllm-guard-{os.urandom(8).hex()}.partial")
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.touch()
        with contextlib.suppress(OSError):  # a file from mktemp is private, and stays so
            draft.chmod(path.stat().st_mode | stat.S_IWUSR)
        draft.write_text(text, encoding="utf-8", errors="replace")
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
    return draft


def real(path: Path) -> Path:
    """Unlike Path.resolve, this does not raise for a loop of links."""
    return Path(os.path.realpath(path))


def cannot_write(path: Path, error: OSError) -> SetupError:
    return SetupError(f"cannot write {path}: {error.strerror}; choose another path")
