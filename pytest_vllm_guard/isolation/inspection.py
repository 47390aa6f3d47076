"""Takes stack traces of live processes, with pystack if permitted and otherwise by a signal."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from pytest_vllm_guard.core.symbols import shorten
from pytest_vllm_guard.isolation.crash_recorder import STACKS_SIGNAL
from pytest_vllm_guard.isolation.processes import command_of
from pytest_vllm_guard.isolation.records import read_records
from pytest_vllm_guard.isolation.stacks import NativeFrame, ProcessStacks, PythonFrame, Thread

_PYSTACK_SECONDS = 30.0
_ANSWER_SECONDS = 2.0
_AT_ONCE = 4


def look_at(processes: list[psutil.Process], records: Path) -> list[ProcessStacks]:
    """Reads every process before it signals any, since waking one may disturb the others."""
    all_stacks = read_stacks(processes)
    for process, stacks in zip(processes, all_stacks, strict=True):
        if not stacks.threads:
            _ask(process, stacks, records)
    return all_stacks


def read_stacks(processes: list[psutil.Process]) -> list[ProcessStacks]:
    """Reads stack traces without sending a signal, so the processes need not be ours."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(_read_with_pystack, processes))


def is_stopped(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_STOPPED
    return False


def _read_with_pystack(process: psutil.Process) -> ProcessStacks:
    stacks = ProcessStacks(process.pid, command_of(process))
    if is_stopped(process):
        stacks.state = "stopped, as by SIGSTOP"
    try:
        done = subprocess.run(
            [sys.executable, "-m", f"{__package__}.remote_stacks", str(process.pid)],
            env={**os.environ, "DEBUGINFOD_URLS": ""},  # or it would download symbols
            capture_output=True,
            errors="replace",
            timeout=_PYSTACK_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        reason = f"took over {_PYSTACK_SECONDS:g} s"
    else:
        if done.returncode == 0:
            stacks.threads = [_thread(**fields) for fields in json.loads(done.stdout)]
            return stacks
        reason = _why_pystack_failed(done.stderr)
    stacks.missing.append(f"the native stacks of other threads, as pystack {reason}")
    return stacks


def _thread(native: list[list[str]], python: list[list[str]]) -> Thread:
    return Thread(
        tuple(NativeFrame(library, shorten(function)) for library, function in native),
        tuple(PythonFrame(*frame) for frame in python),
    )


def _why_pystack_failed(errors: str) -> str:
    if re.search(r"not permitted|Permission", errors):
        return "has no ptrace rights here"
    if re.search(r"InvalidPythonProcess|NotEnoughInformation|determine python version", errors):
        return "reads only Python processes"
    return f"failed ({(errors.strip().splitlines() or ['it was killed'])[-1]})"


def _ask(process: psutil.Process, stacks: ProcessStacks, records: Path) -> None:
    asked = time.monotonic_ns()
    with contextlib.suppress(psutil.Error, OSError):
        if _catches(process.pid, STACKS_SIGNAL):  # the signal would kill any other process
            stopped = is_stopped(process)
            process.send_signal(STACKS_SIGNAL)
            if stopped:
                process.send_signal(signal.SIGCONT)
            while time.monotonic_ns() - asked < _ANSWER_SECONDS * 1e9:
                time.sleep(0.05)
                for record in read_records(records):
                    is_new = record.nanoseconds > asked or record.kind == "python"
                    if record.pid == process.pid and is_new and record.is_complete():
                        stacks.threads = record.stacks().threads
                        return
    reason = stacks.missing.pop().partition(", as ")[2]
    stacks.missing.append(f"its stacks, as {reason}, and it does not answer our signal")


def _catches(pid: int, number: int) -> bool:
    mask = re.search(r"SigCgt:\s+(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace"))
    return bool(mask and int(mask[1], 16) >> (number - 1) & 1)
