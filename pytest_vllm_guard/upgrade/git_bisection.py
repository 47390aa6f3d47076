"""Judges one commit of a checkout of vLLM, for `git bisect run`."""

from __future__ import annotations

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from pytest_vllm_guard.core.errors import SetupError
from pytest_vllm_guard.engine.acts import Acts
from pytest_vllm_guard.report.rehearsal_records import record_of_rehearsal
from pytest_vllm_guard.upgrade.attempts import Attempt, Outcome, Sought

OLD, NEW, SKIP, ABORT = 0, 1, 125, 128
"""git takes any other status below 128 for a verdict too."""

_WHERE = "from importlib.util import find_spec; print(find_spec('vllm').origin)"


def attempt_here(sought: Sought, acts: Acts) -> Attempt:
    _require_the_checkout()
    found = replace(acts, diagnoses=False, last_stage=sought.last_stage).rehearse(sought.act)
    return sought.judge(record_of_rehearsal(found, acts.gpu, ["bisect"]))


def status_of(outcome: Outcome, seeks_the_fix: bool) -> int:
    if outcome in (Outcome.OTHER, Outcome.UNKNOWN):
        return SKIP
    return OLD if (outcome == Outcome.SAME) == seeks_the_fix else NEW


def _require_the_checkout() -> None:
    """With another vLLM, every commit would get one answer, and git would blame the wrong one."""
    if not (own := Path("vllm/__init__.py")).exists():
        return
    command = [sys.executable, "-c", _WHERE]
    found = subprocess.run(command, cwd="/", capture_output=True, text=True, check=False)
    if Path(origin := found.stdout.strip()).resolve() != own.resolve():
        raise SetupError(
            f"this Python imports {origin or 'no vLLM'}, and not this checkout; install it with: "
            "VLLM_USE_PRECOMPILED=1 pip install --editable ."
        )
