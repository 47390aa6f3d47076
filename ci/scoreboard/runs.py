"""Runs a bug's deployment on one release, as a user would, and says what was reported."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ci.maintain.suite_runs import python_of
from ci.scoreboard.board import Bug
from pytest_vllm_guard.core.cache import fingerprint
from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.report.exploration import searches_in
from pytest_vllm_guard.report.record import RunRecord

COMMANDS = {"rehearse": (), "explore": ("--minutes=2", "--tx=popen")}


@dataclass(frozen=True)
class Run:
    status: int
    failures: list[str]
    """Each begins with the known bug that explains it, if one does."""


def run(bug: Bug, release: str, command: str, out: Path) -> Run:
    """Equal deployments share a run, whose record stays in `out`."""
    folder = out.absolute() / fingerprint(bug.command.split(), bug.files, bug.gpu)[:10]
    record, log = (folder / f"{command}-{release}.{suffix}" for suffix in ("json", "log"))
    if not log.exists():
        words = [python_of(f"vllm-{release}"), "-Pm", "pytest_vllm_guard", command]
        words += ["--guard-gpu=sim", f"--gpu={bug.gpu}", f"--json={record}", *COMMANDS[command]]
        # uv compiles no bytecode, and importing vLLM would take twice as long.
        variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
        done = subprocess.run(
            [*words, bug.write(folder)],
            cwd=folder,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        log.write_bytes(done.stdout)
    return _read(RunRecord.read(record)) if record.exists() else Run(Status.NOT_CHECKED, [])


def _read(record: RunRecord) -> Run:
    found = [(e.known_bug, e.finding or e.reason) for e in record.results if e.is_failing]
    found += [(e.known_bug, e.text) for _, own in searches_in(record) for e in own.finds]
    failures = (f"{bug}: {text}" if bug else str(text) for bug, text in found)
    return Run(record.exit_status or 0, list(dict.fromkeys(failures)))
