"""The supervisor's handle on a test process."""

from __future__ import annotations

import contextlib
import os
import signal
import socket

import psutil

from pytest_vllm_guard.core.findings import FindingKind, Leak
from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.isolation.deaths import CLOSED_OUR_DESCRIPTORS, Explanation
from pytest_vllm_guard.isolation.fork_server_handle import ForkServerHandle
from pytest_vllm_guard.isolation.processes import GRACE_SECONDS, descendants
from pytest_vllm_guard.isolation.wire import Message, Wire

_SWEEP_SECONDS = 10 * GRACE_SECONDS


def _dead_end() -> int:
    ours, theirs = socket.socketpair()
    theirs.close()
    return ours.detach()


class IsolatedProcessHandle:
    def __init__(self, fork_server: ForkServerHandle) -> None:
        self.fork_server = fork_server
        self.leaks: list[Leak] = []
        self.status: int | None = None
        self._idle: list[int] | None = None
        fork_server.wire.send("start")
        forked = fork_server.receive(None) or {}
        self.pid: int = forked.get("pid", fork_server.pid)
        # A dead fork server sends no descriptor, so a closed socket reports the death.
        (descriptor,) = fork_server.wire.take_descriptors() or [_dead_end()]
        self.wire = Wire.inherited(descriptor)

    def _next_message(self, timeout: float) -> Message:
        """Returns an empty message if the fork server says nothing in time, or has ended."""
        has_ended = self.fork_server.status is not None
        return {} if has_ended else self.fork_server.receive(timeout) or {}

    def _not_the_tests(self) -> list[int]:
        """Returns the pids that no test started, which the fork server sends after each fork."""
        if self._idle is None:
            self._idle = self._next_message(_SWEEP_SECONDS).get("pids", [])
        return self._idle

    def has_ended(self, timeout: float = 0) -> bool:
        """Is true only once the fork server has also ended the processes that it left behind."""
        self._not_the_tests()
        if self.status is None:
            message = self._next_message(timeout)
            if message.get("kind") == "ended":
                self.status, self.leaks = message["status"], message["leaks"]
            else:
                self.status = self.fork_server.status
        return self.status is not None

    def descendants(self) -> list[psutil.Process]:
        """Returns every process that the test process started, including daemons."""
        below = descendants(self.fork_server.pid, self._not_the_tests())
        return [process for process in below if process.pid != self.pid]

    def death(self) -> Explanation:
        """Explains why the test process stopped answering."""
        if not self.has_ended(GRACE_SECONDS) and self._process():
            return self.stop("crash", CLOSED_OUR_DESCRIPTORS)
        self._await_end()
        assert self.status is not None
        if self.fork_server.status is None:
            return self.fork_server.diagnosis.explain_end(self.pid, self.status)
        why = self.fork_server.diagnosis.explain_end(self.fork_server.pid, self.status)
        return Explanation(
            why.finding, f"{why.text}\n\nThat was the fork server, the test's parent."
        )

    def stop(self, kind: FindingKind, symptom: Symptom) -> Explanation:
        """Takes stack traces, then sends SIGTERM and SIGKILL. The fork server ends descendants."""
        process = self._process()
        if process is None:
            return self.death()
        why = self.fork_server.diagnosis.explain_hang(process, self.descendants(), kind, symptom)
        self._signal(signal.SIGTERM, signal.SIGCONT)
        if not self.has_ended(GRACE_SECONDS):
            self._signal(signal.SIGKILL)
        self._await_end()
        return why

    def interrupt(self, seconds: float) -> bool:
        """Sends SIGINT, so that fixtures are torn down as after Ctrl-C in a plain run."""
        self._signal(signal.SIGINT)
        self.wire.stop_sending()
        while self.wire.receive(seconds):
            pass
        return self.has_ended(GRACE_SECONDS)

    def _await_end(self) -> None:
        if not self.has_ended(_SWEEP_SECONDS):
            # It is stuck in Linux, as after a driver fault, so its fork server would wait for ever.
            self.status = self.fork_server.status = -signal.SIGKILL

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
