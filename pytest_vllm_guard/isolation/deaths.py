"""Explains an executor's death, and turns it into a pytest report."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass
from typing import Literal

import pytest

from pytest_vllm_guard.datatypes.errors import HARNESS_EXIT_STATUS
from pytest_vllm_guard.datatypes.results import Finding, FindingKind, blame

Phase = Literal["setup", "call", "teardown"]

_MEANINGS = {
    signal.SIGFPE: "an integer division by zero or overflow in host code",
    signal.SIGSEGV: "an invalid memory access in host code",
    signal.SIGBUS: "an access to memory that is not backed",
    signal.SIGILL: "an instruction that this CPU does not have",
    signal.SIGABRT: "abort() was called",
    signal.SIGKILL: "killed from outside, perhaps for lack of memory",
}
_FRAME = re.compile(r'\s+File "(.*)", line \S+ in (.*)')
_RUNNER_FRAME = re.compile(r'\s+File ".*/(_pytest|pluggy)/')


@dataclass(frozen=True)
class Death:
    kind: FindingKind
    summary: str
    dump: str | None
    """What faulthandler wrote, or None if no test had begun."""
    stdout: str = ""
    stderr: str = ""

    def report(self, item: pytest.Item, phase: Phase, duration: float) -> pytest.TestReport:
        stacks = _stacks(self.dump or "")
        where = blame(_FRAME.findall(stacks))
        finding = Finding(self.kind, self.summary.partition("\n")[0], where)
        text = self.summary
        if self.dump is not None:
            text += f"\n\n{stacks or 'No Python stack could be taken.'}"
        output = {"stdout": self.stdout, "stderr": self.stderr}
        return pytest.TestReport(
            item.nodeid,
            item.location,
            dict.fromkeys(item.keywords, 1),
            "failed",
            text,
            phase,
            sections=[(f"Captured {name} {phase}", text) for name, text in output.items() if text],
            duration=duration,
            guard_finding=finding.to_json(),
        )


def explain_status(status: int) -> tuple[FindingKind, str]:
    """`status` is negative for a signal, as in subprocess."""
    if status == HARNESS_EXIT_STATUS:
        return "harness", "Harness error: a kernel did not compile for the simulated GPU"
    if status >= 0:
        return "crash", f"Crashed: the process exited with status {status}"
    try:
        number = signal.Signals(-status)
    except ValueError:
        return "crash", f"Crashed with signal {-status}"
    return "crash", f"Crashed with {number.name}: {_MEANINGS.get(number, signal.strsignal(number))}"


def _stacks(dump: str) -> str:
    """Each thread's frames down to pytest's own, with the interrupted thread first."""
    threads = re.findall(r"^(Current thread|Thread) \S+.*\n((?:  .*\n?)+)", dump, re.MULTILINE)
    blocks = []
    for label, frames in sorted(threads, key=lambda thread: thread[0] != "Current thread"):
        lines = frames.splitlines()
        end = next((i for i, line in enumerate(lines) if i and _RUNNER_FRAME.match(line)), None)
        title = "Python stack" if label == "Current thread" else "Another thread"
        blocks.append("\n".join([f"{title} (most recent call first):", *lines[:end]]))
    return "\n\n".join(blocks)
