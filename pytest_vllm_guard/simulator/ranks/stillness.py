"""Tells processes that have all come to rest from those that are slow, on a machine of any load."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from pytest_vllm_guard.core.download_marker import DOWNLOADING

_SHARE_OF_A_POLLER = 0.08
"""A process that only wakes to look for work takes less of a core than this."""
_LONGEST_STEP = 1.0
"""In a longer one this process did not run either, as after Ctrl-Z."""


@dataclass(frozen=True)
class _Sample:
    seconds: float
    runnable: frozenset[tuple[str, str]]
    """These threads wanted a core, a disk or a download. Each has its count of sleeps."""


class Stillness:
    def __init__(self, parent: int, apart: int) -> None:
        """It follows every descendant of `parent`, but for the process `apart`."""
        self._parent, self._apart = psutil.Process(parent), apart
        self.forget()

    def forget(self) -> None:
        self._samples: dict[int, _Sample] = {}
        self._sampled, self._still = time.monotonic(), 0.0

    def seconds(self) -> float:
        """Says how long none of them has worked, as far as the calls since `forget` show."""
        now, samples = time.monotonic(), {}
        for each in self._parent.children(recursive=True):
            with contextlib.suppress(OSError, psutil.Error):
                if each.pid != self._apart:
                    samples[each.pid] = _sample(each)
        has_worked = samples.keys() != self._samples.keys() or self._has_worked(samples, now)
        self._still = 0.0 if has_worked else self._still + min(now - self._sampled, _LONGEST_STEP)
        self._samples, self._sampled = samples, now
        return self._still

    def _has_worked(self, samples: dict[int, _Sample], now: float) -> bool:
        most = _SHARE_OF_A_POLLER * (now - self._sampled)
        for pid, sample in samples.items():
            earlier = self._samples[pid]
            is_starved = sample.runnable & earlier.runnable
            if is_starved or sample.seconds - earlier.seconds > most:
                return True
        return bool(samples.keys() & _waiting_for_locks())


def _sample(process: psutil.Process) -> _Sample:
    runnable = set()
    for thread in Path(f"/proc/{process.pid}/task").iterdir():
        with contextlib.suppress(OSError):
            lines = (thread / "status").read_text(errors="replace").splitlines()
            status = dict(line.partition(":\t")[::2] for line in lines)
            if status["State"][0] in "RD" or status["Name"] == DOWNLOADING:
                runnable.add((thread.name, status.get("voluntary_ctxt_switches", "")))
    return _Sample(sum(process.cpu_times()[:4]), frozenset(runnable))


def _waiting_for_locks() -> set[int]:
    """Another run may be building what these processes need."""
    with contextlib.suppress(OSError):
        rows = map(str.split, Path("/proc/locks").read_text().splitlines())
        return {int(row[5]) for row in rows if row[1] == "->"}
    return set()
