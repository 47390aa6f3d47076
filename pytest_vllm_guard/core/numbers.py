"""Provides argparse types for numbers."""

from __future__ import annotations

import argparse
import contextlib


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number above 0")
    return int(text)


def count_from_zero(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 0 up")
    return int(text)


def work(text: str) -> float:
    return _number(text, "number from 0 up", may_be_zero=True)


def above_zero(text: str) -> float:
    return _number(text, "number above 0", suffix="%")


def positive_seconds(text: str) -> float:
    return _number(text, "number of seconds above 0")


def limit_seconds(text: str) -> float:
    return _number(text, "number of seconds; 0 means no limit", may_be_zero=True)


def _number(text: str, wanted: str, may_be_zero: bool = False, suffix: str = "") -> float:
    with contextlib.suppress(ValueError):
        number = float(text.removesuffix(suffix))
        if number > 0 or (may_be_zero and number == 0):
            return number
    raise argparse.ArgumentTypeError(f"{text!r} is no {wanted}")
