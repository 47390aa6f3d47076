"""Tells what we made in the cache from what is the user's, who may name any folder for it."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from pytest_vllm_guard.core.cache import CHECKSUMS
from pytest_vllm_guard.core.outputs import RECORD

STACK_MARK = ".vllm-guard-stack"
STACKS_LOCK = ".lock"
STACK_NAME = re.compile(r"(vllm|flashinfer)-\d")

_KEY = "[0-9a-f]{16}"
_PRIVATE = rf"hub-{_KEY}|inductor|(vllm|hf|hugging|transformers)\w*_(cache\w*|config_root)"
_CACHES_OF_THE_CPU_PLATFORM = ("vllm", "triton", ".cache")


def entries_of(part: Path) -> tuple[list[Path], list[Path]]:
    """Returns what is ours in one part of the cache, and what is not."""
    entries = sorted(part.iterdir())
    ours = [each for each in entries if not each.is_symlink() and _is_ours(part.name, each)]
    return ours, sorted({*entries} - {*ours})


def is_our_stack(folder: Path) -> bool:
    """Earlier releases and ci/stack leave no mark. They use uv, under a lock beside the stacks."""
    if (folder / STACK_MARK).is_file():
        return True
    if STACK_NAME.match(folder.name) and folder.with_name(STACKS_LOCK).exists():
        with contextlib.suppress(OSError):
            return b"\nuv = " in (folder / "pyvenv.cfg").read_bytes()
    return False


def megabytes(entries: list[Path]) -> float:
    """Stacks share files through hard links, which count once."""
    blocks = {}
    for entry in entries:
        inner = (f"{parent}/{name}" for parent, _, names in os.walk(entry) for name in names)
        for path in (str(entry), *inner):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                blocks[status.st_ino] = status.st_blocks
    return sum(blocks.values()) * 512 / 1e6


def _is_ours(part: str, entry: Path) -> bool:
    name = entry.name
    if _is_built(entry) or re.fullmatch(rf"{_KEY}\.(lock|partial)", name):
        return True
    match part:
        case "stacks":
            return is_our_stack(entry)
        case "modules" if name == "downloads":
            return _has_only(entry, rf"{_KEY}(\.lock)?")
        case "modules":
            return (
                _has_only(entry, r"sm\d+")
                if re.fullmatch(_KEY, name)
                else bool(re.fullmatch(rf"(tvm-ffi|triton-ptx|(rehearsal-)?triton)-{_KEY}", name))
            )
        case "objects":
            files = rf"({_KEY}){{2}}\.(o|json)|\d+\.partial"
            return bool(re.fullmatch(_KEY * 2, name)) and _has_only(entry, files)
        case "triton":
            return bool(re.fullmatch(rf"{_KEY}(\.\d+)?", name)) and entry.is_file()
        case "deployments":
            is_sweeps = re.fullmatch(rf"{_KEY}\.json", name) and RECORD.is_of(entry)
            return bool(is_sweeps or (re.fullmatch(_KEY, name) and entry.is_dir()))
        case "results":
            return bool(re.fullmatch(rf"{_KEY}\.seconds", name))
        case "private":
            return bool(re.fullmatch(_PRIVATE, name)) and entry.is_dir()
        case "cpu-platform":
            is_in_use = any(map(_is_built, entry.parent.iterdir()))
            return is_in_use and name in _CACHES_OF_THE_CPU_PLATFORM
    return False


def _is_built(entry: Path) -> bool:
    """`build_once` leaves checksums in such a folder, and a lock beside it."""
    signs = (entry / CHECKSUMS, entry.with_name(f"{entry.name}.lock"))
    return bool(re.fullmatch(_KEY, entry.name)) and any(each.exists() for each in signs)


def _has_only(folder: Path, pattern: str) -> bool:
    return folder.is_dir() and all(re.fullmatch(pattern, each.name) for each in folder.iterdir())
