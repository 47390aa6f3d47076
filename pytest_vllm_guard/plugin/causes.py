"""Puts triage's word on a failure in front of its report."""

from __future__ import annotations

import pytest

from pytest_vllm_guard.core.errors import Status
from pytest_vllm_guard.core.findings import Finding
from pytest_vllm_guard.isolation import pytest_internals


def cause_in_log(log: str) -> dict[str, str] | None:
    """As a report can carry it from the test's process."""
    from pytest_vllm_guard.triage.diagnosis import diagnose_text

    found = diagnose_text(log)
    if found.status != Status.FOUND or found.fault is None:
        return None
    return {"family": found.family, "evidence": found.fault.line.text}


def lead_with_cause(report: pytest.TestReport, finding: Finding, version: str | None) -> str | None:
    """Returns the family. A signal that we saw says more than a log, and a symptom less."""
    from pytest_vllm_guard.triage.families import FAMILIES, family_of_failure

    logged = getattr(report, "guard_logged_cause", None)
    family = family_of_failure(str(finding)) if finding.kind != "harness" else None
    if logged and (family is None or (family.is_symptom and logged["family"] != "unknown")):
        family = FAMILIES[logged["family"]]
    if family is None:
        return None
    lines = [f"Cause: {family.name}: {family.title}."]
    lines += [] if report.longreprtext.startswith(finding.summary) else [f"  {finding}"]
    lines += [f"  The server's log has: {logged['evidence'][:600]}"] if logged else []
    if finding.kind != "crash":  # a crash's first step is to get the stack that follows here
        lines += [f"  Next: {step}" for step in family.advice(version)[:1]]
    pytest_internals.prepend_to_failure(report, "\n".join(lines) + "\n\n")
    return family.name
