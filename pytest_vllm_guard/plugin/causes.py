"""Names the failure family of a failed test, at the top of its report."""

from __future__ import annotations

from dataclasses import dataclass

import pytest

from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.isolation import pytest_internals


@dataclass(frozen=True)
class LoggedCause:
    """What triage found in the log of a test's server."""

    family: str
    line: str


def cause_in_log(log: str) -> LoggedCause | None:
    from pytest_vllm_guard.triage.diagnosis import diagnose_text

    found = diagnose_text(log)
    if found.status != Status.FOUND or found.fault is None:
        return None
    return LoggedCause(found.family, found.fault.line.text)


def lead_with_cause(
    report: pytest.TestReport, finding: Finding, logged: LoggedCause | None, version: str | None
) -> str | None:
    """Puts the cause at the top of the report, and returns the failure family.

    A signal outranks the server's log, which outranks a mere symptom.
    """
    from pytest_vllm_guard.triage.families import FAMILIES, family_of_failure

    family = family_of_failure(str(finding)) if finding.kind != "harness" else None
    if logged and (family is None or (family.is_symptom and logged.family != "unknown")):
        family = FAMILIES[logged.family]
    if family is None:
        return None
    lines = [f"Cause: {family.name}: {family.title}."]
    lines += [] if report.longreprtext.startswith(finding.summary) else [f"  {finding}"]
    lines += [f"  The server's log has: {logged.line[:600]}"] if logged else []
    if finding.kind != "crash":  # a crash's first step is to get the stack trace, shown below
        lines += [f"  Next: {step}" for step in family.advice(version)[:1]]
    pytest_internals.prepend_to_failure(report, "\n".join(lines) + "\n\n")
    return family.name
