"""Turns explanations into pytest's reports. Their text is the same in terminal, JUnit and JSON."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Literal

import pytest

from pytest_vllm_guard.isolation import pytest_internals
from pytest_vllm_guard.isolation.attachments import FINDING
from pytest_vllm_guard.isolation.deaths import Explanation

Phase = Literal["setup", "call", "teardown"]


def passed(item: pytest.Item, phase: Phase) -> pytest.TestReport:
    """Makes a passing report for a phase whose own report was lost in a crash."""
    return pytest.TestReport.from_item_and_call(item, pytest.CallInfo.from_call(_nothing, phase))


def _nothing() -> None:
    return None


def of_death(
    item: pytest.Item,
    phase: Phase,
    why: Explanation,
    sections: Iterable[tuple[str, str]],
    duration: float,
) -> pytest.TestReport:
    report = passed(item, phase)
    lines = [why.text.rstrip(), _as_text(sections), "\n"]
    report.outcome = "failed"
    report.longrepr = pytest_internals.failure_text(item, lines, why.text.partition("\n")[0])
    report.duration, report.start = duration, time.time() - duration
    FINDING.put(report, why.finding)
    return report


def add_to_failure(report: pytest.TestReport, why: Explanation) -> None:
    text = why.text + _as_text(report.sections)
    report.sections = []
    pytest_internals.append_to_failure(report, "Processes below this test", text)
    if why.finding:
        FINDING.put(report, why.finding)
        pytest_internals.prepend_to_summary(report, f"{why.finding.headline}; then ")


def _as_text(sections: Iterable[tuple[str, str]]) -> str:
    """Formats sections for the failure's own text, since JUnit omits sections by default."""
    return "".join(f"\n\n----- {title} -----\n{text.rstrip()}" for title, text in sections if text)
