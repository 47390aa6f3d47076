"""Makes a hollow copy of a checkpoint: each shard has its real header, and a hole for its data.

What is wrong with the checkpoint itself is copied too, so that vLLM gives the verdict. What only
this machine lacks raises NoHeaders.
"""

from __future__ import annotations

import fnmatch
import json
import mmap
import os
import re
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

LARGEST_HEADER = 100_000_000  # safetensors refuses a larger one
MOST_FILES = 4096

_INDEX = "model.safetensors.index.json"
_MISTRAL_INDEX = "consolidated.safetensors.index.json"
_MISTRAL_SHARDS = "consolidated*.safetensors"
LFS_POINTER = b"version "
_READERS = 8

# vLLM refuses a KV-cache scale of 0, divides by others, and warns of one that is 1.
_HALF = {
    "F64": struct.pack("<d", 0.5),
    "F32": struct.pack("<f", 0.5),
    "F16": struct.pack("<e", 0.5),
    "BF16": struct.pack("<f", 0.5)[2:],
}
_LARGEST_SCALE = 512  # elements: enough for one a head or an expert
LARGEST_VALUE = _LARGEST_SCALE * max(map(len, _HALF.values()))
"""A tensor with more bytes than this lies in a hole."""
# vLLM checks the values of these, and no constant would pass.
_READ_BY_VALUE = re.compile(r"(\.input_rotation|csf(32)?_exceptions|_version)$")
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class NoHeaders(Exception):
    """The message is a clause that says why."""


class LostHeaders(NoHeaders):
    """They exist, and we failed to get or to use them. That is a gap."""


class Source(Protocol):
    place: str
    is_original: bool
    """A folder may be a partial copy of what production loads. The hub is the thing itself."""

    def list(self) -> dict[str, int]:
        """Returns the size of each file."""

    def read(self, name: str, count: int) -> bytes:
        """Returns the first bytes of a file."""


class Folder:
    is_original = False

    def __init__(self, path: Path) -> None:
        self._path, self.place = path, f"the folder {path}"

    def list(self) -> dict[str, int]:
        patterns = ("*.safetensors*", "*/*.safetensors*", "*/*/*.safetensors")
        files = (file for pattern in patterns for file in self._path.glob(pattern))
        return {str(f.relative_to(self._path)): f.stat().st_size for f in files if f.is_file()}

    def read(self, name: str, count: int) -> bytes:
        try:
            with (self._path / name).open("rb", buffering=0) as file:
                return file.read(count)
        except OSError as error:
            raise LostHeaders(f"{name} in {self.place} cannot be read ({error.strerror})") from None


def copy_hollow(source: Source, load_format: str, target: Path) -> list[str]:
    """Fills `target`, and returns sentences about what was odd."""
    sizes = {name: size for name, size in source.list().items() if _stays_inside(name)}
    shards = sorted(fnmatch.filter(sizes, "*.safetensors"))
    if len(shards) > MOST_FILES:
        raise LostHeaders(f"{source.place} has over {MOST_FILES} safetensors files")
    try:
        target.mkdir(parents=True, exist_ok=True)
        _require_holes(target)
        indexes = {name: _copy_index(source, name, target) for name in sizes if _is_index(name)}
        needed = _choose(shards, indexes, load_format)
        missing = sorted(needed - set(sizes))
        has_none = len(missing) == len(needed)
        # An index that names other shards than those beside it is wrong in every copy.
        is_stale = missing and has_none and fnmatch.filter(shards, "model*")
        if missing and not is_stale and (has_none or not source.is_original):
            raise NoHeaders(f"{source.place} lacks {_some(missing)}, which its index names")
        if not needed:
            raise NoHeaders(f"{source.place} has no safetensors weights")

        # The others are copied if they can be, since a few models ask for them by name.
        def copy(name: str) -> str | None:
            try:
                state = _copy_shard(source, name, sizes[name], target / name)
            except (NoHeaders, OSError):
                if name in needed:
                    raise
            return state if name in needed else None

        with ThreadPoolExecutor(_READERS) as pool:
            states = dict(zip(shards, pool.map(copy, shards), strict=True))
    except (OSError, OverflowError) as error:
        raise LostHeaders(f"this machine cannot hold or map a hollow copy ({error})") from None
    sentences = {
        "damaged": "In {place}, the header of {names} is damaged. vLLM was given it as it is.",
        "short": "In {place}, the data of {names} is cut short. It was taken for a partial copy.",
    }
    return [
        sentence.format(place=source.place, names=_some(names))
        for state, sentence in sentences.items()
        if (names := [name for name in shards if states[name] == state])
    ]


def _some(names: Sequence[str]) -> str:
    return names[0][:200] + (f" and {len(names) - 1} more" if names[1:] else "")


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts


def _is_index(name: str) -> bool:
    return PurePosixPath(name).name in (_INDEX, _MISTRAL_INDEX)


def _require_holes(folder: Path) -> None:
    probe = folder / "probe"
    with probe.open("wb") as file:
        file.truncate(1 << 24)
    is_solid = probe.stat().st_blocks * 512 >= 1 << 24
    probe.unlink()
    if is_solid:
        raise OSError("its temporary folder has no sparse files; set TMPDIR")


def _copy_index(source: Source, name: str, target: Path) -> set[str]:
    """Returns the shards that it names, or none if it is damaged."""
    text = source.read(name, LARGEST_HEADER)
    if text.startswith(LFS_POINTER):
        raise NoHeaders(f"{name} in {source.place} is a Git LFS pointer")
    if len(text) == LARGEST_HEADER:
        raise LostHeaders(f"{name} in {source.place} is over 100 MB")
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (target / name).write_bytes(text)
    try:
        return {str(PurePosixPath(shard)) for shard in set(json.loads(text)["weight_map"].values())}
    except _MALFORMED:
        return set()


def _choose(shards: list[str], indexes: dict[str, set[str]], load_format: str) -> set[str]:
    """Returns the shards without which vLLM cannot load. vLLM then chooses for itself."""
    on_top = [name for name in shards if "/" not in name]
    consolidated = fnmatch.filter(on_top, _MISTRAL_SHARDS)
    if load_format == "mistral" or (load_format == "auto" and consolidated):
        return indexes.get(_MISTRAL_INDEX) or set(consolidated)
    return indexes.get(_INDEX) or set(on_top)


def _copy_shard(source: Source, name: str, size: int, path: Path) -> str:
    start = source.read(name, 8)
    if start == LFS_POINTER:
        raise NoHeaders(f"{name} in {source.place} is a Git LFS pointer")
    length = int.from_bytes(start, "little")
    if 0 < length <= LARGEST_HEADER:
        start = source.read(name, 8 + length)
    is_cut = length == 0 or (length <= LARGEST_HEADER and len(start) < 8 + length)
    if is_cut and not (source.is_original and len(start) == size):
        kind = LostHeaders if source.is_original else NoHeaders
        raise kind(f"{name} in {source.place} does not hold its whole header")
    try:
        tensors = json.loads(start[8:])
        tensors.pop("__metadata__", None)
        ends = [0, *(int(each["data_offsets"][1]) for each in tensors.values())]
        data_size = max(ends)
        values = list(_small_values(tensors))
        state = "short" if size < len(start) + data_size and not source.is_original else "whole"
    except _MALFORMED:
        ends, data_size, values, state = [], 0, [], "damaged"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w+b") as file:
        file.write(start)
        for offset, value in values:
            file.seek(len(start) + offset)
            file.write(value)
        file.truncate(len(start) + data_size if state == "short" or not size else size)
        # safetensors touches each tensor's first byte. A miss would cache a megabyte of zeros.
        for end in ends:
            os.posix_fadvise(file.fileno(), len(start) + end, 1, os.POSIX_FADV_WILLNEED)
        if start:  # torch maps it so, which Linux refuses for a file larger than the memory.
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY).close()
    return state


def _small_values(tensors: dict[str, Any]) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and the bytes of each tensor for which zeros would not do."""
    for name, tensor in tensors.items():
        if _READ_BY_VALUE.search(name):
            raise LostHeaders(f"vLLM needs the real values of {_some([name])}")
        begin, end = map(int, tensor["data_offsets"])
        half = _HALF.get(tensor["dtype"])
        if half and "scale" in name and 0 <= begin < end <= begin + _LARGEST_SCALE * len(half):
            yield begin, half * ((end - begin) // len(half))
