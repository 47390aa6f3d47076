"""The supervisor's hold on a host and on its current executor."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Hashable
from typing import IO, Any

import psutil
import pytest

from pytest_vllm_guard.datatypes.results import FindingKind
from pytest_vllm_guard.isolation.deaths import Death, explain_status
from pytest_vllm_guard.isolation.executor import DUMP_STACKS
from pytest_vllm_guard.isolation.host import PYTEST_COMMAND, ROLE_VARIABLE
from pytest_vllm_guard.isolation.processes import descendants, send_signal
from pytest_vllm_guard.isolation.wire import Message, Wire

_DUMP_SECONDS = 0.3
_GRACE_SECONDS = 2.0
_LOG_TAIL_BYTES = 8000


class HostHandle:
    def __init__(
        self,
        config: pytest.Config,
        environment: Hashable,
        variables: dict[str, str],
        role: dict[str, Any],
    ) -> None:
        self.environment = environment
        self._log = _scratch_file()
        ours, theirs = socket.socketpair()
        self.wire = Wire(ours)
        role = {**role, "wire": theirs.fileno(), "path": sys.path}
        with theirs:
            self._process = subprocess.Popen(
                [*PYTEST_COMMAND, *config.invocation_params.args],
                cwd=config.invocation_params.dir,
                env={**os.environ, **variables, ROLE_VARIABLE: json.dumps(role)},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid

    def log(self) -> str:
        return _read(self._log)[-_LOG_TAIL_BYTES:]

    def kill(self) -> int:
        if self._process.poll() is None:
            send_signal(descendants(self.pid), signal.SIGKILL)
            self._process.kill()
        return self._process.wait()

    def exit_status(self) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_SECONDS)
        return self.kill()

    def close(self) -> None:
        """On seeing the wire close, the host ends all that is below it and leaves."""
        self.wire.close()
        self.exit_status()
        self._log.close()


class ExecutorHandle:
    def __init__(self, host: HostHandle, share_terminal: bool) -> None:
        self._host = host
        self._dump = _scratch_file()
        self._ending: Message | None = None
        ours, theirs = socket.socketpair()
        self.wire = Wire(ours)
        with theirs:
            terminal = [1, 2] if share_terminal else []
            host.wire.send("start", [theirs.fileno(), self._dump.fileno(), *terminal])
        started = host.wire.receive()
        self.pid: int = started["pid"] if started else host.pid

    def has_ended(self, timeout: float = 0) -> bool:
        if self._ending is None:
            self._ending = self._host.wire.receive(timeout)
            if self._ending is None and self._host.wire.closed:
                self._ending = {
                    "status": self._host.exit_status(),
                    "output": ("", self._host.log()),
                }
        return self._ending is not None

    def death(self) -> Death:
        """Why the executor stopped talking."""
        if not self.has_ended(_GRACE_SECONDS):
            return self.stop("crash", "Crashed: the test closed the connection to its supervisor")
        assert self._ending is not None
        return self._explain(*explain_status(self._ending["status"]))

    def stop(self, kind: FindingKind, summary: str) -> Death:
        """Takes the stacks, then asks the process tree to end, then makes it."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            send_signal([process], DUMP_STACKS)
            send_signal([process], signal.SIGCONT)
            if not self.has_ended(_DUMP_SECONDS):
                send_signal([process, *descendants(self.pid)], signal.SIGTERM)
            if not self.has_ended(_GRACE_SECONDS):
                send_signal([process], signal.SIGKILL)
        if not self.has_ended(10 * _GRACE_SECONDS):
            # Stuck in the kernel, as after a driver fault. Its host would wait for ever.
            self._host.kill()
            self.has_ended(_GRACE_SECONDS)
        return self._explain(kind, summary)

    def close(self) -> None:
        self.wire.close()
        self._dump.close()

    def _explain(self, kind: FindingKind, summary: str) -> Death:
        output = self._ending["output"] if self._ending else ()
        return Death(kind, summary, _read(self._dump), *output)


def _scratch_file() -> IO[bytes]:
    return tempfile.TemporaryFile("a+b")


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
