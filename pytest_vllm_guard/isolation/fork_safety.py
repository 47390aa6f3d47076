"""Prepares a fork server to be forked many times, or finds why it cannot be."""

from __future__ import annotations

import ctypes
import functools
import os
import random
import re
import threading
from collections.abc import Collection
from gc import freeze  # by name, since `simulate` tells our freezing from a test's
from pathlib import Path

_OMP_PAUSE_HARD = 2


def thread_hazard(before_collection: Collection[threading.Thread]) -> str | None:
    """Names a thread that a fork would lose. tqdm's is ignored, as it only redraws bars."""
    for thread in threading.enumerate():
        if thread not in before_collection and not type(thread).__module__.startswith("tqdm"):
            return f"an import started the thread {thread.name!r}"
    return None


def prepare() -> None:
    # After any parallel operation, such as torch's, GNU OpenMP hangs in a fork unless paused.
    maps = Path("/proc/self/maps").read_text(errors="replace")
    for path in set(re.findall(r"/.*/libgomp[^/]*\.so[.\d]*$", maps, re.MULTILINE)):
        if pause := getattr(ctypes.CDLL(path, mode=os.RTLD_NOLOAD), "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_HARD)
    freeze()  # or each fork's first garbage collection would copy every page


def fork() -> int:
    """Forks and restores the state of `random`, as Python's reseeding would undo a test's seed."""
    restore = functools.partial(random.setstate, random.getstate())
    if (pid := os.fork()) == 0:
        restore()
    return pid
