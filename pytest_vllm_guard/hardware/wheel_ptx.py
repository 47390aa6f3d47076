"""Finds kernels of vLLM's wheel that a driver would have to compile, and is too old for.

Within a major release of CUDA, an older driver runs newer machine code. It refuses newer PTX.
"""

from __future__ import annotations

import importlib.util
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_vllm_guard.hardware.driver import COMPATIBILITY_VARIABLE

Version = tuple[int, int]

_MODULE = struct.Struct("<I2xHQ")
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ")
_MAGIC, _PTX = 0xBA55ED50, 1
_ONE_ARCHITECTURE, _ONE_FAMILY = 1 << 20, 1 << 21
_PTX_LAGS_CUDA_BY = 4  # PTX 9.2 came with CUDA 13.2


class _Entry(NamedTuple):
    kind: int
    size: int
    payload_size: int
    minor: int
    major: int
    architecture: int
    flags: int

    def runs_on(self, capability: Version) -> bool:
        built_for = divmod(self.architecture, 10)
        if self.flags & _ONE_ARCHITECTURE:
            return built_for == capability
        is_portable = self.kind == _PTX and not self.flags & _ONE_FAMILY
        return built_for <= capability and (is_portable or built_for[0] == capability[0])


def vllms_libraries() -> list[Path]:
    found = importlib.util.find_spec("vllm")
    folder = Path(found.origin).parent if found and found.origin else None
    return sorted([*folder.glob("*.so"), *folder.glob("*/*.so")]) if folder else []


def refused_ptx(libraries: list[Path], driver: Version, capability: Version) -> str | None:
    """Says which of the libraries have kernels that cannot start with this driver and GPU."""
    needs = {each.name.partition(".")[0]: _cuda_needed(each, capability) for each in libraries}
    if not (names := [name for name, needed in needs.items() if needed > driver]):
        return None
    return (
        "The driver runs CUDA {}.{}, and some kernels in {} reach this GPU only as PTX of CUDA "
        "{}.{}. Launching one fails with 'unsupported toolchain', and whether this deployment "
        "does was not checked. Update the driver, or install CUDA's forward-compatibility package "
        "and set {}=1."
    ).format(*driver, ", ".join(names), *max(needs.values()), COMPATIBILITY_VARIABLE)


def _cuda_needed(library: Path, capability: Version) -> Version:
    needed = (0, 0)
    for entries in _modules_of(library):
        usable = [each for each in entries if each.runs_on(capability)]
        if usable and all(each.kind == _PTX for each in usable):
            needed = max(needed, min((e.major + _PTX_LAGS_CUDA_BY, e.minor) for e in usable))
    return needed


def _modules_of(library: Path) -> Iterator[list[_Entry]]:
    """Only headers are read. A damaged library is left to vLLM's own import."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            section = ELFFile(file).get_section_by_name(".nv_fatbin")
            at, size = (section["sh_offset"], section["sh_size"]) if section else (0, 0)
            last = at + size
            while at < last:
                magic, size, entries_size = _MODULE.unpack_from(data, at)
                if magic != _MAGIC or not size:
                    return
                entries, at, end = [], at + size, at + size + entries_size
                while at < end:
                    entries.append(entry := _Entry(*_ENTRY.unpack_from(data, at)))
                    at += max(entry.size, _ENTRY.size) + entry.payload_size
                yield entries
    except (ELFError, OSError, ValueError, struct.error):
        return
