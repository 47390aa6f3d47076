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
import shlex
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import webencodings

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.triage.exports import as_a_log
from pytest_vllm_guard.triage.formats import Format, Unclear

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
_UTF_16 = re.compile(rb"(?:[ -~]\0){16}")


class EmptyLog(SetupError):
    pass


class CutArchive(Exception):
    """All that can be read of the archive has been yielded."""


def name_of(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def blocks_of(path: str, form: Format) -> Iterator[bytes]:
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
                text = _as_text(_as_utf8(_in_blocks(iter(reader)), form), name, form)
                yield from as_a_log(text, name, form)
            except EmptyLog:
                if reader.is_cut:
                    raise SetupError(
                        f"{name} is an archive that is cut off; copy it again"
                    ) from None
                raise
            if reader.is_cut:
                raise CutArchive(f"{name} is an archive that is cut off, so its end is unknown")
    except Unclear as doubt:
        looks, *choices = doubt.args
        yes, no = (shlex.quote(f"{each}={path}") for each in choices)
        raise SetupError(
            f"{name} seems to have {looks}; give --format {yes} if so, or --format {no} if not"
        ) from None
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


def _as_utf8(blocks: Iterator[bytes], form: Format) -> Iterator[bytes]:
    """The scanner searches bytes, so a log that is UTF-8 already is not decoded."""
    first, unmarked = next(blocks), form.encoding or "utf-8"
    texts, encoding = webencodings.iter_decode(itertools.chain([first], blocks), unmarked)
    if encoding is webencodings.UTF8:
        return itertools.chain([first.removeprefix(codecs.BOM_UTF8)], blocks)
    return map(str.encode, texts)


def _as_text(blocks: Iterator[bytes], name: str, form: Format) -> Iterator[bytes]:
    is_empty = True
    for number, block in enumerate(blocks):
        if b"\0" in block and not form.encoding and (found := _UTF_16.search(block)):
            encoding = "utf-16be" if found.start() % 2 else "utf-16le"
            raise Unclear("UTF-16 throughout, with no byte order mark", encoding, "utf-8")
        text = block.replace(b"\0", b"")  # a log that was rotated in place has a hole of these
        if is_empty and text.strip():
            is_empty, sample = False, text[:_SAMPLE_BYTES]
            if len(_CONTROL.findall(sample)) > 1 + _MOST_CONTROL_SHARE * len(sample):
                raise SetupError(f"{name} is not text; give a log, plain or as gzip, bzip2 or xz")
        is_whole_file = not number and len(block) < _BLOCK_BYTES
        # Only a file with no line feed at all has its lines numbered by carriage returns.
        yield text.replace(b"\r", b"\n") if is_whole_file and b"\n" not in text else text
    if is_empty:
        raise EmptyLog(f"{name} is empty; vLLM writes to both standard output and standard error")
