"""The supervisor's hold on an executor."""

from __future__ import annotations

import contextlib
import os
import signal
import socket

import psutil

from pytest_vllm_guard.core.findings import FindingKind, Leak
from pytest_vllm_guard.isolation.deaths import CLOSED_OUR_DESCRIPTORS, Explanation
from pytest_vllm_guard.isolation.host_handle import HostHandle
from pytest_vllm_guard.isolation.processes import GRACE_SECONDS, descendants
from pytest_vllm_guard.isolation.wire import Wire

_SWEEP_SECONDS = 10 * GRACE_SECONDS


def _dead_end() -> int:
    ours, theirs = socket.socketpair()
    theirs.close()
    return ours.detach()


class ExecutorHandle:
    def __init__(self, host: HostHandle) -> None:
        self.host = host
        self.leaks: list[Leak] = []
        self.status: int | None = None
        self._idle: list[int] | None = None
        host.wire.send("start")
        forked = host.receive(None) or {}
        self.pid: int = forked.get("pid", host.pid)
        # A host that has died gives none, and a dead end then reads as the executor's death.
        (descriptor,) = host.wire.take_descriptors() or [_dead_end()]
        self.wire = Wire.inherited(descriptor)

    def _not_the_tests(self) -> list[int]:
        """The processes below the host that no test started. It says so after each fork."""
        if self._idle is None:
            message = self.host.receive(_SWEEP_SECONDS) if self.host.status is None else None
            self._idle = message.get("pids", []) if message else []
        return self._idle

    def has_ended(self, timeout: float = 0) -> bool:
        """True once the host has also ended all that it left behind."""
        self._not_the_tests()
        if self.status is None:
            message = self.host.receive(timeout) if self.host.status is None else None
            if message and message["kind"] == "ended":
                self.status, self.leaks = message["status"], message["leaks"]
            else:
                self.status = self.host.status
        return self.status is not None

    def descendants(self) -> list[psutil.Process]:
        """All that it has started, daemons included."""
        below = descendants(self.host.pid, self._not_the_tests())
        return [process for process in below if process.pid != self.pid]

    def death(self) -> Explanation:
        """Why it stopped talking."""
        if not self.has_ended(GRACE_SECONDS) and self._process():
            return self.stop("crash", CLOSED_OUR_DESCRIPTORS)
        self._await_end()
        assert self.status is not None
        if self.host.status is None:
            return self.host.diagnosis.explain_end(self.pid, self.status)
        why = self.host.diagnosis.explain_end(self.host.pid, self.status)
        return Explanation(why.finding, f"{why.text}\n\nThat was the host, the test's parent.")

    def stop(self, kind: FindingKind, summary: str) -> Explanation:
        """Takes the stacks, then asks it to end, then makes it. The host ends the others."""
        process = self._process()
        if process is None:
            return self.death()
        why = self.host.diagnosis.explain_hang(process, self.descendants(), kind, summary)
        self._signal(signal.SIGTERM, signal.SIGCONT)
        if not self.has_ended(GRACE_SECONDS):
            self._signal(signal.SIGKILL)
        self._await_end()
        return why

    def interrupt(self, seconds: float) -> bool:
        """As Ctrl-C does to a plain run, which then tears its fixtures down."""
        self._signal(signal.SIGINT)
        self.wire.stop_sending()
        while self.wire.receive(seconds):
            pass
        return self.has_ended(GRACE_SECONDS)

    def _await_end(self) -> None:
        if not self.has_ended(_SWEEP_SECONDS):
            # Stuck in the kernel, as after a driver fault. Its host would wait for ever.
            self.status = self.host.status = -signal.SIGKILL

    def _process(self) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if not self.has_ended():
                return process
        return None

    def _signal(self, *numbers: int) -> None:
        for number in numbers:
            if self._process():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pid, number)
