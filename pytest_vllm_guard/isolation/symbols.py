"""Names the library and function at an address of a process that is gone."""

from __future__ import annotations

import bisect
import functools
import re
import struct
from collections.abc import Sequence
from pathlib import Path

from pytest_vllm_guard.core.symbols import readable_names
from pytest_vllm_guard.isolation.stacks import NativeFrame

_MAPPING = re.compile(r"^(\w+)-(\w+) ..x. (\w+) \S+ \d+ +(.+)$", re.MULTILINE)
_SYMBOL = struct.Struct("<IBBHQQ")  # Elf64_Sym, which pyelftools parses a hundred times slower
_FUNCTION_TYPES = (2, 10)


def name_frames(addresses: Sequence[int], maps: str) -> tuple[NativeFrame, ...]:
    """`maps` is the text of the process's /proc/PID/maps."""
    mappings = [
        (int(start, 16), int(end, 16), int(offset, 16), path)
        for start, end, offset, path in _MAPPING.findall(maps)
    ]

    def locate(address: int) -> NativeFrame:
        for start, end, offset, path in mappings:
            if start <= address < end:
                position = address - start + offset
                return NativeFrame(path, _read(path).function_at(position) or f"{position:#x}")
        return NativeFrame("?", f"{address:#x}")

    frames = [locate(address) for address in addresses]
    names = readable_names([frame.function for frame in frames])
    return tuple(
        NativeFrame(frame.library, name) for frame, name in zip(frames, names, strict=True)
    )


class _Symbols:
    """A stripped function gets no name, rather than that of its nearest neighbour."""

    def __init__(self, path: str) -> None:
        from elftools.common.exceptions import ELFError
        from elftools.elf.elffile import ELFFile

        self._segments: list[tuple[int, int, int]] = []
        self._functions: list[tuple[int, int, int]] = []
        try:
            with Path(path).open("rb") as file:
                elf = ELFFile(file)
                table = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
                if table is None:
                    return
                self._names: bytes = elf.get_section(table["sh_link"]).data()
                self._segments = [
                    (segment["p_offset"], segment["p_filesz"], segment["p_vaddr"])
                    for segment in elf.iter_segments("PT_LOAD")
                ]
                self._functions = sorted(
                    (start, size, name)
                    for name, info, _, _, start, size in _SYMBOL.iter_unpack(table.data())
                    if size and info & 0xF in _FUNCTION_TYPES
                )
        except (OSError, ELFError, struct.error):
            pass

    def function_at(self, position: int) -> str | None:
        for offset, length, base in self._segments:
            if offset <= position < offset + length:
                address = position - offset + base
                if index := bisect.bisect(self._functions, (address + 1,)):
                    start, size, name = self._functions[index - 1]
                    if address < start + size:
                        return self._names[name : self._names.index(0, name)].decode("latin-1")
        return None


def _read(path: str) -> _Symbols:
    try:
        return _read_version(path, Path(path).stat().st_mtime_ns)
    except OSError:
        return _read_version(path, 0)


@functools.lru_cache(maxsize=16)
def _read_version(path: str, _modified: int) -> _Symbols:
    return _Symbols(path)
