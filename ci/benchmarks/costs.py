"""Measures the cost of a command, and reports a figure against its target."""

from __future__ import annotations

import contextlib
import resource
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ci.maintain.suite_runs import CHECKOUT

_COMPILERS = ("cc1plus", "nvcc")


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_gb: float
    busy_cores: float
    """So many of the machine's cores were at work, on average, while a compiler ran."""


def measure(command: list[Any], expected_status: int = 0, **options: Any) -> Cost:
    """Runs the command. Its peak memory is the largest total PSS of its process tree."""
    before, started, peak = children_cpu(), time.perf_counter(), 0
    busy = []
    psutil.cpu_percent(percpu=True)
    with psutil.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                cores = sum(psutil.cpu_percent(percpu=True)) / 100
                busy += [cores] if any(each.name() in _COMPILERS for each in tree) else []
                peak = max(peak, sum(each.memory_full_info().pss for each in tree))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(1)
    if process.returncode != expected_status:
        sys.exit(f"this ended with status {process.returncode}: {' '.join(map(str, command))}")
    seconds, cores = time.perf_counter() - started, statistics.fmean(busy or [0])
    return Cost(seconds, children_cpu() - before, peak / 1e9, cores)


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def export(commit: str, folder: Path) -> Path:
    """Writes the files of an earlier commit of ours into a new folder."""
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def report(what: str, value: float, low: float = 0, high: float = float("inf")) -> bool:
    met = low <= value <= high
    target = f"at least {low}" if low else f"at most {high}"
    print(f"{what}: {value:.2f} ({target}{'' if met else ': MISSED'})", flush=True)
    return met
