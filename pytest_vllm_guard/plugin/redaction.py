"""Keeps secrets and control characters out of what pytest prints of a test that we explain."""

from __future__ import annotations

import pytest

from pytest_vllm_guard.core.text import fit_to_show
from pytest_vllm_guard.isolation import pytest_internals
from pytest_vllm_guard.isolation.attachments import FINDING


def redact(report: pytest.TestReport) -> None:
    report.sections = [(title, fit_to_show(text)) for title, text in report.sections]
    if report.passed:
        return
    if finding := FINDING.get(report):
        FINDING.put(report, finding.rewritten(fit_to_show))
    if hasattr(report, "wasxfail"):
        report.wasxfail = fit_to_show(report.wasxfail)
    if isinstance(report.longrepr, tuple):
        path, line, reason = report.longrepr
        report.longrepr = path, line, fit_to_show(reason)
    elif (text := report.longreprtext) != fit_to_show(text):
        pytest_internals.rewrite_failure(report, fit_to_show)
