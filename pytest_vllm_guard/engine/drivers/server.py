"""Starts and stops a real `vllm serve` on loopback."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence

import psutil

from pytest_vllm_guard.core.evidence import Check
from pytest_vllm_guard.datatypes.errors import CheckFailed, NotChecked, StartFailed
from pytest_vllm_guard.isolation.processes import command_of, descendants, send_signal
from pytest_vllm_guard.live.client import ServerClient
from pytest_vllm_guard.triage.tracebacks import first_exception

_POLL_SECONDS = 0.2
_STOP_SECONDS = 10.0
_VLLM_SERVE = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Server(ServerClient):
    def __init__(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        is_exact: bool,
        why_no_worker: str | None = None,
        folder: str | None = None,
        api_key: str | None = None,
        program: Sequence[str] = _VLLM_SERVE,
        port: int | None = None,
    ) -> None:
        """`arguments` follow `program`, and `variables` are its whole environment.

        Call `await_ready` next, and `stop` in any case.
        """
        port = port or free_port()
        super().__init__(f"http://127.0.0.1:{port}", api_key)
        self.is_exact = is_exact
        """This is true if its tokens must match the reference's."""
        self.is_spoiled = False
        self._why_no_worker = why_no_worker
        self.checks: set[Check] = set()
        self._started = time.monotonic()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._text, self._shown = "", 0
        self._below: set[psutil.Process] = set()
        self.process = subprocess.Popen(
            [*program, *arguments, "--host", "127.0.0.1", "--port", str(port)],
            env=variables,
            cwd=folder,
            stdout=self._log,
            stderr=self._log,
        )

    def await_ready(self, seconds: float = math.inf) -> None:
        """Waits for /health. A test sets no limit here, as its own excludes compile time."""
        __tracebackhide__ = True
        self.checks.add("start")
        while self.health() != 200:
            self.processes()
            if (status := self.process.poll()) is not None:
                cause = first_exception(self.log())
                raise StartFailed(status, cause, time.monotonic() - self._started)
            if time.monotonic() - self._started > seconds:
                raise CheckFailed(
                    "start", f"the server had not come up after {seconds:g} s", "late"
                )
            time.sleep(_POLL_SECONDS)
        self.processes()

    def log(self) -> str:
        if not self._log.closed:
            self._text = os.pread(self._log.fileno(), 1 << 30, 0).decode(errors="replace")
        return self._text

    def take_new_log(self) -> str:
        log = self.log()
        new, self._shown = log[self._shown :], len(log)
        return new

    def processes(self) -> list[psutil.Process]:
        """Returns the processes below the API server, including any that it has orphaned."""
        self._below.update(descendants(self.process.pid))
        return sorted(filter(command_of, self._below), key=lambda process: process.pid)

    def find(self, title: str) -> psutil.Process:
        """Finds the last process with this text in its title, such as `Worker` or `EngineCore`."""
        named = {command_of(process).strip(): process for process in self.processes()}
        for name in reversed(named):
            if title in name:
                return named[name]
        if self._why_no_worker and title.removeprefix("VLLM::").startswith("Worker"):
            raise NotChecked(self._why_no_worker)
        raise LookupError(f"no process of the server is called {title!r}; it has {list(named)}")

    def stop(self) -> None:
        below = self.processes()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(0 if self.is_spoiled else _STOP_SECONDS)
        self.process.kill()
        send_signal(below, 9)
        self.process.wait()
        psutil.wait_procs(below, _STOP_SECONDS)
        self.log()
        self._log.close()
