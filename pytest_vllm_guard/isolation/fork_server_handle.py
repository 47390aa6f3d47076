"""The supervisor's handle on a fork server."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import psutil
import pytest

from pytest_vllm_guard.datatypes.errors import Symptom
from pytest_vllm_guard.isolation import reaper
from pytest_vllm_guard.isolation.crash_recorder import CrashRecorder
from pytest_vllm_guard.isolation.deaths import Explanation
from pytest_vllm_guard.isolation.diagnosis import Diagnosis
from pytest_vllm_guard.isolation.output import OutputFiles, take_text
from pytest_vllm_guard.isolation.processes import descendants
from pytest_vllm_guard.isolation.wire import Message

_UNCONFIGURE_SECONDS = 10.0


class ForkServerHandle:
    def __init__(
        self,
        config: pytest.Config,
        environment: Hashable,
        variables: dict[str, str],
        crash_recorder: CrashRecorder,
        role: dict[str, Any],
    ) -> None:
        self.environment = environment
        self.branch: Hashable = None
        self.has_branched = False
        self.output = OutputFiles()
        self.uncollected: dict[Path, Explanation] = {}
        self.collecting: Path | None = None
        self.ready: Message | None = None
        self.status: int | None = None
        self._records = Path(tempfile.mkdtemp(prefix="pytest-guard-"))
        self.diagnosis = Diagnosis(self._records, crash_recorder.lack)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        terminal = [os.dup(1), os.dup(2)]
        own_path = [*sys.path, *os.environ.get("PYTHONPATH", "").split(os.pathsep), ""]
        given_path = variables.get("PYTHONPATH", "").split(os.pathsep)
        role = {
            **role,
            "path": sys.path + [entry for entry in given_path if entry not in own_path],
            "argv": sys.argv,
            "arguments": config.invocation_params.args,
            "workerinput": getattr(config, "workerinput", None),
            "output": self.output.descriptors,
            "terminal": terminal,
            "records": self._records,
            "preloaded": crash_recorder.library is not None,
        }
        self._reaper, self.wire = reaper.start(
            "reap",
            role,
            crash_recorder.environment(variables, self._records),
            cwd=config.invocation_params.dir,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[*self.output.descriptors, *terminal],
        )
        for descriptor in terminal:
            os.close(descriptor)
        self.pid = self._reaper.pid

    def receive(self, timeout: float | None) -> Message | None:
        message = self.wire.receive(timeout)
        if message and message["kind"] == "fork_server_ended":
            self.status = message["status"]
        elif self.wire.closed and self.status is None:
            self.status = self._reaper.wait()
        return message

    def await_start(self, first_test: str, branch: Hashable, limit: float) -> Explanation | None:
        """Returns why it did not start, if so. `collecting` then names any path to blame."""
        if self.ready:
            self.wire.send("leave")
            self.receive(limit or None)
        self.ready, self.branch, self.has_branched = None, branch, False
        self.wire.send("prepare", test=first_test, branch=branch is not None)
        deadline = time.monotonic() + limit
        while message := self.receive(max(deadline - time.monotonic(), 0) if limit else None):
            if message["kind"] == "born":
                self.has_branched, self.pid = self.pid != self._reaper.pid, message["pid"]
            elif message["kind"] == "fork_server_ended":
                break
            elif message["kind"] == "collecting":
                self.collecting = message["path"] and Path(message["path"])
            elif message["kind"] == "uncollected":
                text = f"Collecting this test a second time failed.\n\n{message['text']}"
                self.uncollected[Path(message["path"])] = Explanation.of_harness_error(text)
            elif message["kind"] == "ready":
                self.ready = message
                self.diagnosis.forget()
                return None
        if self.status is not None:
            why = self.diagnosis.explain_end(self.pid, self.status)
        else:
            text = f"Timeout: no start after {limit:g} s; --guard-compile-timeout raises this"
            process, late = psutil.Process(self.pid), Symptom(text, "timeout.start")
            why = self.diagnosis.explain_hang(process, descendants(self.pid), "hang", late)
        doing = f"collected {self.collecting}" if self.collecting else "started"
        log = take_text(self._log.fileno())
        return Explanation(
            why.finding, f"{why.text}\n\nThis happened as the fork server {doing}.\n\n{log}"
        )

    def close(self, is_idle: bool = False) -> None:
        """An idle fork server is given time to run its pytest_unconfigure hooks."""
        self.wire.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._reaper.wait(_UNCONFIGURE_SECONDS if is_idle else 0)
        finally:
            reaper.dismiss(self._reaper)
            shutil.rmtree(self._records, ignore_errors=True)
            self.output.close()
            self._log.close()
