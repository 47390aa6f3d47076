"""Makes files of the texts that an input holds, which may have keys, for as long as we run.

Such a file has no name on any disk, so the kernel drops it with this process, however that ends.
"""

from __future__ import annotations

import contextlib
import functools
import re
import shutil
import tempfile
from pathlib import Path
from typing import IO

from pytest_vllm_guard.core.cache import cache_root
from pytest_vllm_guard.core.errors import SetupError

# vLLM writes its variables there for people to read, and never reads them itself.
_VLLMS_NOTES = "modules/*/*/rehearsal/vllm/torch_compile_cache/*/*/*/cache_key_factors.json"

_held: list[IO[bytes] | tempfile.TemporaryDirectory[str]] = []


def hold(text: str) -> Path:
    """Returns a path at which this process and its children can read the text."""
    try:
        _held.append(file := tempfile.TemporaryFile())  # noqa: SIM115
        file.write(text.encode(errors="replace"))
        file.flush()
    except OSError as error:
        raise _cannot_hold(error) from error
    return Path("/proc/self/fd").resolve() / str(file.fileno())


@functools.cache
def hold_as(name: str, text: str) -> Path:
    """Returns a link of this name to the text, since vLLM tells a file's kind by its name."""
    try:
        _held.append(folder := tempfile.TemporaryDirectory(prefix="vllm-guard-"))
        (link := Path(folder.name, name)).symlink_to(hold(text))
    except OSError as error:
        raise _cannot_hold(error) from error
    return link


def remove_old_copies() -> None:
    """Earlier releases kept each such text in the cache, and let vLLM save its API key there."""
    with contextlib.suppress(OSError, SetupError):
        for folder in cache_root().glob("deployments/*"):
            if re.fullmatch(r"[0-9a-f]{16}", folder.name):
                shutil.rmtree(folder, ignore_errors=True)
        for path in cache_root().glob(_VLLMS_NOTES):
            if b'"VLLM_API_KEY": "' in path.read_bytes():
                path.unlink(missing_ok=True)


def _cannot_hold(error: OSError) -> SetupError:
    return SetupError(f"cannot make a temporary file ({error.strerror}); set TMPDIR to a folder")
