"""Gives a case the same inputs in every run and every process."""

from __future__ import annotations

import zlib


def seed_for(name: str) -> int:
    return zlib.crc32(name.encode())
