"""Estimates how long an upgrade still takes, from how long such steps last took on this machine."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

from pytest_vllm_guard.core.cache import cache_root
from pytest_vllm_guard.upgrade.steps import Running, Step

_LEAST_SHARE = 0.1
"""A step that is overdue, and counts no tests, is taken to have this share of its time left."""


class TimeLeft:
    def __init__(self, steps: Sequence[Step], at_once: int) -> None:
        self._left = {step.path: _usual_seconds(step) for step in steps if not step.is_done()}
        self._usual, self._at_once = dict(self._left), at_once

    def drop(self, step: Step) -> None:
        self._left.pop(step.path, None)

    def note_end(self, ended: Running) -> None:
        self.drop(ended.step)
        if ended.step.is_done() and not ended.is_resumed:
            with contextlib.suppress(OSError):
                _file_of(ended.step).parent.mkdir(exist_ok=True)
                _file_of(ended.step).write_text(f"{ended.seconds_without_compiling:.0f}")

    def describe(self, running: Sequence[Running]) -> str:
        for each in running:
            self._left[each.step.path] = _seconds_left(each, self._usual[each.step.path])
        seconds = max(sum(self._left.values()) / self._at_once, *self._left.values(), 0)
        left = f"about {round(seconds / 60)} min" if seconds > 45 else "under a minute"
        is_compiling = any(each.compiled for each in running)
        return f"{left} left{', and the compiling' if is_compiling else ''}"


def _seconds_left(running: Running, usual: float) -> float:
    spent, (done, selected) = running.seconds_without_compiling, running.count()
    if spent > usual and done:
        return spent * (selected - done) / done
    return max(usual - spent, _LEAST_SHARE * spent)


def _usual_seconds(step: Step) -> float:
    with contextlib.suppress(OSError, ValueError):
        return int(_file_of(step).read_text())
    return step.likely_seconds


def _file_of(step: Step) -> Path:
    return cache_root() / "results" / f"{step.kind}.seconds"
