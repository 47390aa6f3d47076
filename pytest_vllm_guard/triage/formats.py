"""Holds what `--format` says of a file, where the file does not say it itself."""

from __future__ import annotations

from typing import NamedTuple

CHOICES = {
    **dict.fromkeys(("utf-8", "utf-16le", "utf-16be"), "encoding"),
    **dict.fromkeys(("oldest-first", "newest-first"), "order"),
    **dict.fromkeys(("unwrapped", "wrapped"), "wrapping"),
}


class Format(NamedTuple):
    """An empty field means the first of its choices, unless the file looks otherwise."""

    encoding: str = ""
    order: str = ""
    wrapping: str = ""


class Unclear(Exception):
    """Its arguments are how the file looks, the format that says so, and the one that denies it."""
