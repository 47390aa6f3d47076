"""Injects a fault into a busy server, and finds out from the outside what happened."""

from __future__ import annotations

import contextlib
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_vllm_guard.datatypes.errors import CheckFailed
from pytest_vllm_guard.engine.drivers.server import Server
from pytest_vllm_guard.engine.workloads.load import Load
from pytest_vllm_guard.isolation.diagnosis import Diagnosis
from pytest_vllm_guard.isolation.inspection import is_stopped
from pytest_vllm_guard.isolation.processes import command_of, send_signal

_LONG_ANSWER = 64


@dataclass(frozen=True)
class Detection:
    victim: str
    pid: int
    fault: str
    symptom: CheckFailed
    seconds: float
    diagnosis: str
    """This describes each dead or stopped process. It is made without knowing the victim."""

    def __str__(self) -> str:
        return f"{self.fault} to {self.victim}: after {self.seconds:.1f} s, {self.symptom}"


@contextlib.contextmanager
def inject(server: Server, load: Load, title: str, fault: signal.Signals) -> Iterator[Detection]:
    """Signals the process with this title. A stopped process is resumed afterwards."""
    __tracebackhide__ = True
    victim, diagnosis, before = server.find(title), Diagnosis.within_a_test(), server.metrics()
    name = f"{command_of(victim).strip()} (process {victim.pid})"
    diagnosis.note(server.processes())
    load.send(1, _LONG_ANSWER)
    load.watch(until=lambda: server.metrics() != before)
    server.is_spoiled = True
    victim.send_signal(fault)
    started = time.monotonic()
    load.send(1, _LONG_ANSWER)  # a fast GPU may have answered the first one already
    try:
        load.watch()
    except CheckFailed as symptom:
        seconds = time.monotonic() - started
        found = diagnosis.explain_failure(0, list(filter(is_stopped, server.processes())))
        detection = Detection(
            name, victim.pid, fault.name, symptom, seconds, found.text if found else ""
        )
    else:
        raise CheckFailed(
            "injection",
            f"{fault.name} to {name} had no effect",
            "no_effect",
            signal=fault.name,
            process=name,
        )
    try:
        yield detection
    finally:
        send_signal([victim], signal.SIGCONT)
    server.is_spoiled = fault != signal.SIGSTOP
