"""Draws images and sounds, and writes them as files, with nothing but the standard library."""

from __future__ import annotations

import array
import base64
import functools
import io
import math
import random
import struct
import wave
import zlib
from typing import Any

_CELLS = 3  # along each side of an image
_NOTE_SECONDS = 0.2


@functools.lru_cache(64)
def image(seed: int, width: int, height: int) -> bytes:
    """Returns a PNG of a few fields around one colour, so that no average of it is another's."""
    draws = random.Random(seed)
    tint = [draws.randrange(160) for _ in range(3)]
    fields = [
        [[value + draws.randrange(80) for value in tint] for _ in range(_CELLS)]
        for _ in range(_CELLS)
    ]
    rows = [
        bytes(value + x % 16 for x in range(width) for value in colours[x * _CELLS // width])
        for colours in fields
    ]
    pixels = b"".join(b"\0" + rows[y * _CELLS // height] for y in range(height))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(pixels), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in chunks
    )


@functools.lru_cache(64)
def sound(seed: int, seconds: float, rate: int = 16_000) -> bytes:
    """Returns a WAV of notes over a drone, in one channel of 16 bits."""
    draws = random.Random(seed)
    drone, *notes = (100 * 60 ** draws.random() for _ in range(int(seconds / _NOTE_SECONDS) + 2))
    samples = array.array("h")
    for number in range(int(seconds * rate)):
        angle, note = 2 * math.pi * number / rate, notes[int(number / rate / _NOTE_SECONDS)]
        samples.append(int(9000 * (math.sin(drone * angle) + math.sin(note * angle))))
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


def as_a_part(modality: str, file: bytes) -> dict[str, Any]:
    """Returns a part of a chat's message that holds the file itself, so that nothing is fetched."""
    kind = "png" if modality == "image" else "wav"
    url = f"data:{modality}/{kind};base64,{base64.b64encode(file).decode()}"
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def text_in(reply: Any) -> str:
    """`reply` is a transcription, or one event of its stream."""
    if "choices" not in reply:
        return str(reply["text"])
    return "".join(each["delta"].get("content") or "" for each in reply["choices"])
