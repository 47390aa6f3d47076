"""Runs one program as a test is run: under the crash recorder, and below a reaper."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from pytest_vllm_guard.isolation import reaper
from pytest_vllm_guard.isolation.crash_recorder import CrashRecorder, unrecorded
from pytest_vllm_guard.isolation.diagnosis import Diagnosis
from pytest_vllm_guard.isolation.processes import descendants


class Program:
    """Its processes and its scratch folder go when this is closed, or when this process dies."""

    def __init__(
        self, given: bytes, log: IO[bytes], reapers_variables: Mapping[str, str], preloads: bool
    ) -> None:
        """The program will read `given` on its standard input, and write to `log`."""
        self._recorder = CrashRecorder.build(wanted=preloads)
        self.scratch = Path(tempfile.mkdtemp(prefix="vllm-guard-"))
        self._records = self.scratch / "crash-records"
        self._records.mkdir()
        self.diagnosis = Diagnosis(self._records, self._recorder.lack)
        self.status: int | None = None
        """This is negative for a signal, as in subprocess."""
        role = {"path": [Path(entry).absolute() for entry in sys.path], "scratch": self.scratch}
        with tempfile.TemporaryFile() as standard_input:
            standard_input.write(given)
            standard_input.seek(0)
            self._reaper, self._wire = reaper.start(
                "reap_program",
                role,
                unrecorded(reapers_variables),
                cwd=self._records,
                stdin=standard_input,
                stdout=log,
                stderr=log,
            )
        self.pid = self._reaper.pid

    def start(self, words: Sequence[str], variables: Mapping[str, str], folder: str | None) -> None:
        self._wire.send(
            "start",
            words=list(words),
            variables=self._recorder.environment(variables, self._records),
            folder=str(Path(folder or ".").absolute()),
        )
        if born := self._wire.receive():
            self.pid = born["pid"]

    def has_ended(self, timeout: float = 0) -> bool:
        if self.status is None:
            if ended := self._wire.receive(timeout):
                self.status = ended["status"]
            elif self._wire.closed:
                self.status = self._reaper.wait()
        return self.status is not None

    def descendants(self) -> list[psutil.Process]:
        """Returns every process that the program started, including daemons."""
        return [each for each in descendants(self._reaper.pid) if each.pid != self.pid]

    def close(self) -> None:
        self._wire.close()
        reaper.dismiss(self._reaper)
        shutil.rmtree(self.scratch, ignore_errors=True)
