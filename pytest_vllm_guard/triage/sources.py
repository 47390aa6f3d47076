"""Reads a log, however it is compressed or encoded, as blocks of UTF-8."""

from __future__ import annotations

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import webencodings

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.triage.exports import as_a_log

STANDARD_INPUT = "-"

_GIB = 1 << 30
_LARGEST_LOG = 32 * _GIB
_LARGEST_OF_ANY_ARCHIVE = _GIB
_MOST_EXPANSION = 200
_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 14
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_CONTROL = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_MOST_CONTROL_SHARE = 0.01


class EmptyLog(SetupError):
    pass


class CutArchive(Exception):
    """All that can be read of the archive has been yielded."""


def name_of(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def blocks_of(path: str) -> Iterator[bytes]:
    name = name_of(path)
    try:
        with contextlib.ExitStack() as files:
            stream: Any = sys.stdin.buffer
            if path != STANDARD_INPUT:
                stream = files.enter_context(Path(path).open("rb"))
            start, size = stream.peek(8), _size_of(path)
            most = _LARGEST_LOG
            for magic, decompress in _DECOMPRESSORS.items():
                if start.startswith(magic):
                    stream = files.enter_context(decompress(stream))
                    if size:
                        most = min(most, max(_LARGEST_OF_ANY_ARCHIVE, _MOST_EXPANSION * size))
            if size > most:
                raise _too_large(name, most)
            reader = _Reader(stream, name, most)
            try:
                yield from as_a_log(_as_text(_as_utf8(_in_blocks(iter(reader))), name), name)
            except EmptyLog:
                if reader.is_cut:
                    raise SetupError(
                        f"{name} is an archive that is cut off; copy it again"
                    ) from None
                raise
            if reader.is_cut:
                raise CutArchive(f"{name} is an archive that is cut off, so its end is unknown")
    except OSError as error:
        raise SetupError(
            f"cannot read {name}: {error.strerror or error}; give a log file"
        ) from None
    except (zlib.error, lzma.LZMAError) as error:
        raise SetupError(f"{name} is a damaged archive ({error}); copy it again") from None


def _size_of(path: str) -> int:
    """This is 0 for a pipe."""
    return 0 if path == STANDARD_INPUT else Path(path).stat().st_size


def _too_large(name: str, most: int) -> SetupError:
    return SetupError(
        f"{name} holds more than the limit of {most / _GIB:.3g} GiB; give the part around the crash"
    )


@dataclass
class _Reader:
    """Yields as much of a truncated archive as can be read."""

    stream: io.BufferedIOBase
    name: str
    most: int
    is_cut: bool = False

    def __iter__(self) -> Iterator[bytes]:
        size = 0
        try:
            while piece := self.stream.read1(_BLOCK_BYTES):
                if (size := size + len(piece)) > self.most:
                    raise _too_large(self.name, self.most)
                yield piece
        except EOFError:
            self.is_cut = True


def _in_blocks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    block, size = [], 0
    for piece in pieces:
        block.append(piece)
        if (size := size + len(piece)) >= _BLOCK_BYTES:
            yield b"".join(block)
            block, size = [], 0
    yield b"".join(block)


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """The scanner searches bytes, so a log that is UTF-8 already is not decoded."""
    first = next(blocks)
    texts, encoding = webencodings.iter_decode(itertools.chain([first], blocks), webencodings.UTF8)
    if encoding is webencodings.UTF8:
        return itertools.chain([first.removeprefix(codecs.BOM_UTF8)], blocks)
    return map(str.encode, texts)


def _as_text(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    line_end = None
    for block in blocks:
        # A log that was rotated in place has NUL bytes, and so has UTF-16 with no byte order mark.
        if b"\0" in block:
            block = block.replace(b"\0", b"")
        if line_end is None and block.strip():
            sample = block[:_SAMPLE_BYTES]
            if len(_CONTROL.findall(sample)) > 1 + _MOST_CONTROL_SHARE * len(sample):
                raise SetupError(f"{name} is not text; give a log, plain or as gzip, bzip2 or xz")
            line_end = b"\n" if b"\n" in block or len(block) >= _BLOCK_BYTES else b"\r"
        yield block.replace(b"\r", b"\n") if line_end == b"\r" else block
    if line_end is None:
        raise EmptyLog(f"{name} is empty; vLLM writes to both standard output and standard error")
