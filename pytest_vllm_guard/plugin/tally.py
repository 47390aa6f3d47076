"""Turns pytest's reports of each test into one result."""

from __future__ import annotations

import sys

import pytest

from pytest_vllm_guard.core.secrets import hide_in_text
from pytest_vllm_guard.hardware.gpus import GpuTarget
from pytest_vllm_guard.hardware.targets import gpu_options
from pytest_vllm_guard.isolation.attachments import FINDING
from pytest_vllm_guard.plugin.raised import RAISED
from pytest_vllm_guard.plugin.verdicts import CaseVerdict
from pytest_vllm_guard.report.commands import in_this_python
from pytest_vllm_guard.report.failures import signature
from pytest_vllm_guard.report.record import Outcome, Result
from pytest_vllm_guard.simulator.policy import policy

_SEVERITY: dict[Outcome, int] = {
    "passed": 0,
    "not_checked": 1,
    "xfailed": 2,
    "failed": 3,
    "error": 3,
}
_OUR_WORDS = ("guard_evidence", "guard_gpu", "guard_checks")
_OPTION_DEFAULTS = {
    "tier": "quick",
    "seed": 0,
    "examples": None,
    "emulate": None,
    "deployment": None,
    "server": None,
    "serve": None,
}


def outcome_of(report: pytest.TestReport) -> Outcome:
    if report.skipped:
        has_run = hasattr(report, "wasxfail") and not report.wasxfail.startswith("[NOTRUN]")
        return "xfailed" if has_run else "not_checked"
    if report.passed:
        return "passed"
    ours = (finding := FINDING.get(report)) is not None and finding.kind == "harness"
    return "error" if ours or report.when != "call" else "failed"


class Tally:
    """One test's result is that of its worst phase or subtest."""

    def __init__(self, test: str, config: pytest.Config) -> None:
        self.result = Result(test, "passed")
        self._config = config
        self._is_decided = self._is_torn_down = False

    @property
    def is_settled(self) -> bool:
        """A failure counts at once. Anything else counts when the test has run to its end."""
        has_failed = self.result.outcome in ("failed", "error")
        return has_failed or (self._is_decided and self._is_torn_down)

    def take(self, report: pytest.TestReport, verdict: CaseVerdict | None) -> None:
        result = self.result
        result.seconds = round(result.seconds + report.duration, 4)
        for name, value in report.user_properties:
            is_free_text = isinstance(value, str) and name not in _OUR_WORDS
            result.properties[name] = hide_in_text(str(value)) if is_free_text else value
        self._is_torn_down = report.when == "teardown"
        if str(report.outcome) == "rerun" or (report.passed and report.when != "call"):
            return
        is_subtest = type(report) is not pytest.TestReport
        outcome, was = outcome_of(report), _SEVERITY[result.outcome]
        if _SEVERITY[outcome] > was or (outcome == result.outcome == "passed"):
            self._decide(outcome, report, verdict, is_subtest)
        elif report.failed:
            text = hide_in_text(report.longreprtext)
            later = Result(result.id, outcome, finding=FINDING.get(report), detail=text)
            later.raised = RAISED.get(report) or []
            result.later_failures.append(signature(later))
            result.detail = f"{result.detail}\n\nThen, in the {report.when}:\n{text}"
        self._is_decided |= not is_subtest

    def _decide(
        self,
        outcome: Outcome,
        report: pytest.TestReport,
        verdict: CaseVerdict | None,
        is_subtest: bool,
    ) -> None:
        result = self.result
        result.finding, result.outcome, result.reason = FINDING.get(report), outcome, None
        if verdict:
            result.gpu = verdict.gpu.gpu_class
            if verdict.evidence or outcome == "not_checked":  # a failed teardown keeps the call's
                result.evidence = verdict.evidence
                result.ran_on = verdict.gpu.place if verdict.evidence else None
                result.checks = list(verdict.checks) if verdict.evidence else None
            result.case, result.size = verdict.case, verdict.size
            result.known_bug, result.of_deployment = verdict.known_bug, verdict.of_deployment
            result.family, result.rehearsal = verdict.failure_family, verdict.rehearsal
            result.miniature = verdict.miniature
        if outcome == "not_checked":
            skip = report.longrepr[2] if isinstance(report.longrepr, tuple) else None
            reason = str(skip or getattr(report, "wasxfail", "")).removeprefix("Skipped: ")
            result.reason = hide_in_text(f"it ran only in part: {reason}" if is_subtest else reason)
        elif outcome != "passed":
            result.detail = hide_in_text(report.longreprtext)
            result.raised = RAISED.get(report) or []
            result.rerun = _rerun_command(
                self._config, result.id, verdict.asked if verdict else None
            )


def _rerun_command(config: pytest.Config, test: str, gpu: GpuTarget | None) -> str:
    """Writes the command that runs one test again with the same options."""
    file, separator, name = test.partition("::")
    path, here = config.rootpath / file, config.invocation_params.dir
    path = path.relative_to(here) if path.is_relative_to(here) else path
    words = ["pytest", f"{path}{separator}{name}"]
    if gpu and gpu.simulated and policy().foreign:
        words[:0] = [
            "pytest_vllm_guard",
            "simulate",
            f"--gpu={gpu.gpu_class}",
            "--",
            sys.executable,
            "-m",
        ]
    elif gpu and gpu.simulated:
        words += gpu_options(gpu)
    for option, default in _OPTION_DEFAULTS.items():
        if (value := config.getoption(f"guard_{option}")) != default:
            words.append(f"--guard-{option}={value}")
    if config.getoption("guard_trust_code"):
        words.append("--guard-trust-code")
    return in_this_python(words)
