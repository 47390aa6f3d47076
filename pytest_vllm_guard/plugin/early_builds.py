"""Compiles what later cases need, on the cores that the running test leaves idle.

A background process launches the smallest case of each kind, and executes none of its kernels. The
libraries' own locks keep it and the tests from building a module twice.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
import pytest

from pytest_vllm_guard.core.cache import fingerprint
from pytest_vllm_guard.core.cores import share_of_cores
from pytest_vllm_guard.core.installed import versions
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.isolation import crash_recorder, processes
from pytest_vllm_guard.kernels.protocol import KernelCase
from pytest_vllm_guard.kernels.registry import family_of
from pytest_vllm_guard.plugin import gpu_process
from pytest_vllm_guard.plugin.fixtures import CASE, TARGET

_BYTES_A_BUILD = 4 << 30
_LONGEST_SECONDS = 900


def start(first: pytest.Item) -> None:
    """Call it in a fork server for a simulated GPU, once that has imported the libraries."""
    target = first.stash[TARGET]
    items = first.session.items[first.session.items.index(first) :]
    cases = [
        each.stash[CASE] for each in items if CASE in each.stash and each.stash[TARGET] == target
    ]
    built = Path(os.environ["FLASHINFER_WORKSPACE_BASE"], "built", fingerprint(versions()))
    kinds = list(_smallest_of_each_kind(cases).items())[1:]  # the first test builds its own
    left = {built / kind: case for kind, case in kinds if not (built / kind).exists()}
    builders = min(share_of_cores(), psutil.virtual_memory().available // _BYTES_A_BUILD)
    if left and builders > 1:
        _in_a_fork(lambda: _build_all(left, builders, target))


def _smallest_of_each_kind(cases: Sequence[KernelCase]) -> dict[str, KernelCase]:
    smallest: dict[str, KernelCase] = {}
    for case in cases:
        if (family := family_of(case)) and (key := family.build_key(case)) is not None:
            kind = fingerprint(family.name, key)
            smallest[kind] = min(smallest.get(kind, case), case, key=lambda each: each.size)
    return smallest


def _build_all(cases: dict[Path, KernelCase], builders: int, gpu: GpuTarget) -> None:
    processes.adopt_orphans()  # or a test would be blamed for leaving them
    crash_recorder.stop_recording()
    _fall_silent()
    running: dict[int, Path] = {}

    def await_one() -> None:
        if mark := running.pop(os.wait()[0], None):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    for mark, case in cases.items():
        while len(running) == builders:
            await_one()
        running[_in_a_fork(functools.partial(_run, case, gpu))] = mark
    while running:
        await_one()
    processes.end_descendants()


def _run(case: KernelCase, target: GpuTarget) -> None:
    from pytest_vllm_guard.kernels.checks import check_kernel
    from pytest_vllm_guard.kernels.gpu import Gpu

    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LONGEST_SECONDS)
    gpu_process.start(target)
    check_kernel(case, Gpu(target), budget=0)


def _in_a_fork(work: Callable[[], None]) -> int:
    """Whatever goes wrong there, the case's own test will report."""
    if (pid := os.fork()) == 0:
        try:
            processes.on_parents_death(signal.SIGKILL)
            work()
        finally:
            os._exit(0)
    return pid


def _fall_silent() -> None:
    """Also lets go of pipes and sockets, whose closing tells others that a process has ended."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2, *_connections()):
        os.dup2(nothing, descriptor)


def _connections() -> Iterator[int]:
    for path in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            if stat.S_IFMT(path.stat().st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
                yield int(path.name)
