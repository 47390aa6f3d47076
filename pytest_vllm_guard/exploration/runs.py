"""Runs pytest for `explore`, on as many workers as it was given."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.core.text import say
from pytest_vllm_guard.report.record import RunRecord

_SECONDS_BETWEEN_NEWS = 30


@dataclass
class Runs:
    folder: Path
    options: Sequence[str]
    """These choose the GPU and the deployment."""
    workers: Sequence[str]
    """Each is a `--tx` of xdist."""
    was_interrupted: bool = False

    def run(self, name: str, tests: Path, root: Path, *options: str) -> RunRecord:
        """An interruption ends this run alone, and leaves its record incomplete."""
        record, log = self.folder / f"{name}.json", self.folder / f"{name}.log"
        words = [sys.executable, "-m", "pytest", str(tests), "-c", os.devnull, "-v"]
        words += [f"--rootdir={root}", f"--confcutdir={root}", "-pno:cacheprovider"]
        words += [*self.options, *options, f"--guard-json={record}"]
        if list(self.workers) != ["popen"]:
            words += ["--dist=worksteal", *(f"--tx={each}" for each in self.workers)]
        with (
            log.open("w") as output,
            subprocess.Popen(
                words, cwd=self.folder, stdout=output, stderr=output, start_new_session=True
            ) as pytest,
        ):
            try:
                _tell_of_progress(pytest, log)
            except KeyboardInterrupt:
                self.was_interrupted = True
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pytest.pid, signal.SIGINT)
                pytest.wait()
        if not record.exists():
            if self.was_interrupted:
                raise KeyboardInterrupt
            lines = log.read_text(errors="replace").splitlines()
            reason = next((each for each in lines if each.startswith("ERROR: ")), f"see {log}")
            raise SetupError(f"pytest did not start; {reason.removeprefix('ERROR: ')}")
        return RunRecord.read(record)


def _tell_of_progress(pytest: subprocess.Popen[bytes], log: Path) -> None:
    for turn in itertools.count(1):
        with contextlib.suppress(subprocess.TimeoutExpired):
            pytest.wait(_SECONDS_BETWEEN_NEWS)
            return
        text = log.read_text(errors="replace")
        share = re.findall(r"\[ *(\d+)%\]", text)[-1:] or ["0"]
        say(f"{share[0]}% done after {turn * _SECONDS_BETWEEN_NEWS} s")
