"""Runs a user's command on our terminal, under the crash recorder."""

from __future__ import annotations

import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.isolation import deaths
from pytest_vllm_guard.isolation.crash_recorder import CrashRecorder, unrecorded
from pytest_vllm_guard.isolation.diagnosis import Diagnosis


def run_in_the_foreground(words: Sequence[str], variables: Mapping[str, str]) -> tuple[int, str]:
    """Returns the status, which is negative for a signal, and the explanation of any crash."""
    recorder = CrashRecorder.build(wanted=True)
    with tempfile.TemporaryDirectory(prefix="vllm-guard-") as folder:
        diagnosis = Diagnosis(Path(folder), recorder.lack)
        try:
            process = subprocess.Popen(
                words, env=recorder.environment(unrecorded(variables), Path(folder))
            )
        except OSError as error:
            raise SetupError(f"cannot run {words[0]} ({error.strerror}); check its name") from error
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _frame: process.send_signal(received))
        status = process.wait()
        if -status in deaths.FAULTS:
            return status, diagnosis.explain_end(process.pid, status).text
        below = diagnosis.explain_failure(process.pid, []) if status > 0 else None
        return status, below.text if below and below.finding else ""
