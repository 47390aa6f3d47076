"""Turns explanations into pytest's reports. Their text is the same in terminal, JUnit and JSON."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any, Literal

import pytest
from _pytest._code import code

from pytest_vllm_guard.isolation.deaths import Explanation

Phase = Literal["setup", "call", "teardown"]


def passed(item: pytest.Item, phase: Phase) -> pytest.TestReport:
    """For a phase whose own report died with its process."""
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
    lines = code.ReprEntryNative([why.text.rstrip(), _as_text(sections), "\n"])
    path, line, _ = item.location
    report.outcome = "failed"
    report.longrepr = code.ReprExceptionInfo(
        reprtraceback=code.ReprTraceback([lines], None, "native"),
        # The short summary, and JUnit's message.
        reprcrash=code.ReprFileLocation(path, (line or 0) + 1, why.text.partition("\n")[0]),
    )
    report.duration, report.start = duration, time.time() - duration
    report.__dict__["guard_finding"] = why.finding.to_json() if why.finding else None
    return report


def add_to_failure(report: pytest.TestReport, why: Explanation) -> None:
    text = why.text + _as_text(report.sections)
    report.sections = []
    longrepr: Any = report.longrepr
    if hasattr(longrepr, "addsection"):
        longrepr.addsection("Processes below this test", text)
    else:
        report.longrepr = f"{longrepr}\n\n{text}"
    if why.finding:
        report.__dict__["guard_finding"] = why.finding.to_json()
        if crash := getattr(longrepr, "reprcrash", None):  # the short summary, and JUnit's message
            crash.message = f"{why.finding.headline}; then {crash.message}"


def _as_text(sections: Iterable[tuple[str, str]]) -> str:
    """Within the failure's text, since JUnit leaves a report's sections out by default."""
    return "".join(f"\n\n----- {title} -----\n{text.rstrip()}" for title, text in sections if text)
