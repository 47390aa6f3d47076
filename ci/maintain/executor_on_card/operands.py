"""Makes the bits of operands, and reads results as numbers."""

from __future__ import annotations

import functools

import numpy as np
import torch

from ci.maintain.executor_on_card.instructions import bits_of
from tests.support.executor_driver import Array

PART = 1 << 16
ROWS = 4 * PART
FLOATS = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "tf32": torch.float32,
    "f64": torch.float64,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
_POWERS = (0, 1, 3, 5, 6, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)


def float_type(kind: str) -> torch.dtype | None:
    return FLOATS.get(kind.partition("x")[0])


def numbers_in(bits: Array, kind: str) -> Array:
    """A row for each register, with a column for each float in it."""
    words = torch.from_numpy(bits.astype(f"i{bits_of(kind) // 8}"))
    numbers: Array = words.view(float_type(kind)).double().numpy().reshape(len(bits), -1)
    return numbers


@functools.cache
def source(kind: str, position: int) -> Array:
    """Its parts are edge values, random bits, values of ordinary size, and values near to ties."""
    random = np.random.default_rng(position)
    if kind == "pred":
        return (random.random(ROWS) < np.linspace(0, 1, ROWS)).astype(np.uint64)
    name, _, count = kind.partition("x")
    width = bits_of(kind) // int(count or 1)
    packed = np.zeros(ROWS, np.uint64)
    for shift in range(0, bits_of(kind), width):
        noise = random.integers(2**64, size=PART, dtype=np.uint64) >> np.uint64(64 - width)
        if width <= 16:
            noise = random.permutation(PART).astype(np.uint64)
        make = _floats if name in FLOATS else _integers
        edges, ordinary, ties = make(name, width, random)
        parts = np.concatenate([random.choice(edges, PART), noise, ordinary, ties])
        packed |= (parts & np.uint64(2**width - 1)) << np.uint64(shift)
    return packed


def exact_factor(kind: str, position: int) -> Array:
    """Small whole numbers, whose products have the same sum in any order."""
    if not float_type(kind):
        return source(kind, position)
    count = ROWS * int(kind.partition("x")[2] or 1)
    whole = np.random.default_rng(position).integers(-7, 8, count)
    words = torch.from_numpy(whole).float().to(float_type(kind)).view(torch.int32)
    bits: Array = words.numpy().view(np.uint32).astype(np.uint64)
    return bits


def _integers(_name: str, width: int, random: np.random.Generator) -> tuple[Array, Array, Array]:
    near = [sign * 2**power + step for power in _POWERS for step in (-1, 0, 1) for sign in (1, -1)]
    edges = np.array([each % 2**64 for each in near], np.uint64)
    ordinary = random.integers(-8, 72, PART).astype(np.uint64)
    shifted = random.integers(1 << 12, size=PART) << random.integers(width, size=PART)
    return edges, ordinary, (shifted + random.integers(-1, 2, PART)).astype(np.uint64)


def _floats(name: str, width: int, random: np.random.Generator) -> tuple[Array, Array, Array]:
    def bits(numbers: Array) -> Array:
        encoded = torch.from_numpy(numbers).to(FLOATS[name]).view(torch.uint8)
        words: Array = encoded.numpy().view(f"u{width // 8}").astype(np.uint64)
        return words

    def nudged(words: Array) -> Array:
        return words + random.integers(-1, 2, len(words)).astype(np.uint64)

    limits = torch.finfo(FLOATS[name])
    sizes = [0, 0.5, 1.5, 2.5, 448, 57344, 65520, limits.tiny, limits.max, np.inf, np.nan]
    sizes += [2.0**power for power in (*_POWERS, -14, -24, -25, -126, 126)]
    signed = np.array([*sizes, *(-each for each in sizes)])
    ordinary = random.standard_normal(PART) * 2.0 ** random.integers(-6, 7, PART)
    short = random.integers(-4096, 4096, PART) >> random.integers(12, size=PART)
    ties = short * 2.0 ** random.integers(-30, 8, PART)
    return nudged(bits(np.tile(signed, 64))), bits(ordinary), nudged(bits(ties))
