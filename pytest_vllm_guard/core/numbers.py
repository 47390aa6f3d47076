"""Provides argparse types for numbers."""

from __future__ import annotations

import argparse
import contextlib


def count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number above 0")
    return int(text)


def work(text: str) -> float:
    with contextlib.suppress(argparse.ArgumentTypeError):
        return limit_seconds(text)
    raise argparse.ArgumentTypeError(f"{text!r} is no number from 0 up")


def above_zero(text: str) -> float:
    with contextlib.suppress(argparse.ArgumentTypeError):
        return positive_seconds(text.removesuffix("%"))
    raise argparse.ArgumentTypeError(f"{text!r} is no number above 0")


def positive_seconds(text: str) -> float:
    with contextlib.suppress(argparse.ArgumentTypeError):
        if seconds := limit_seconds(text):
            return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is no number of seconds above 0")


def limit_seconds(text: str) -> float:
    try:
        if (seconds := float(text)) >= 0:
            return seconds
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is no number of seconds; 0 means no limit")
