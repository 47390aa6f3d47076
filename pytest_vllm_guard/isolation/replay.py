"""Replays in the supervisor the reports that test processes send about one test."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Iterable
from typing import Any, Literal

import pytest

from pytest_vllm_guard.core.findings import Leak
from pytest_vllm_guard.isolation import pytest_internals
from pytest_vllm_guard.isolation.attachments import FINDING, LEAKS
from pytest_vllm_guard.isolation.deaths import Explanation
from pytest_vllm_guard.isolation.wire import Message

Phase = Literal["setup", "call", "teardown"]

_SUITE_PROPERTIES = pytest.StashKey[set[tuple[str, str]]]()


class RunningTest:
    def __init__(self, item: pytest.Item) -> None:
        self.item = item
        self.hooks = item.ihook  # pytest would compute it again at each use
        self.is_over = False
        self._phase: Message = {"when": "setup", "attempt": None, "xfail": None}
        self._phase_start = time.monotonic()
        self._last: pytest.TestReport | None = None
        self._teardown: pytest.TestReport | None = None
        """This report waits for the test process to exit, since it may still crash or leak."""
        self._undecided: pytest.TestReport | None = None
        """This is a crash that pytest-rerunfailures has not yet decided whether to rerun."""

    def earlier_deaths(self) -> dict[str, Any]:
        """Returns the fields that tell the next test process about attempts that crashed."""
        death = self._undecided
        if death is None:
            return {"attempts": 0, "death": ""}
        return {
            "attempts": vars(death)["rerun"] + 1,
            "death": death.longreprtext.partition("\n")[0],
        }

    def enter_phase(self, message: Message) -> None:
        if message["when"] == "setup":
            self._flush_teardown()
            self._last = None
        self._phase, self._phase_start = message, time.monotonic()

    def unpack(self, data: dict[str, Any]) -> pytest.TestReport:
        config = self.item.config
        data["nodeid"] = self.item.nodeid
        for name in ("sections", "user_properties"):  # JSON has no tuples
            data[name] = list(map(tuple, data[name]))
        for name in ("location", "longrepr"):
            data[name] = tuple(data[name]) if isinstance(data[name], list) else data[name]
        report: pytest.TestReport
        report = config.hook.pytest_report_from_serializable(config=config, data=data)
        return report

    def log(self, report: pytest.TestReport) -> None:
        self._flush_teardown()
        if type(report) is pytest.TestReport:  # not a subtest's
            self._last = report
            if report.when == "teardown":
                self._teardown = report
                return
        self.hooks.pytest_runtest_logreport(report=report)

    def fail(self, why: Explanation, output: dict[str, str], may_rerun: bool = True) -> None:
        """Reports a death in the phase that it happened in."""
        if self._undecided:
            self.decide_rerun(granted=False)
            return
        phase: Phase = self._phase["when"]
        sections = [*(self._last.sections if self._last else [])]
        sections += [(f"Captured {name} {phase}", text) for name, text in output.items()]
        report = _of_death(self.item, phase, why, sections, time.monotonic() - self._phase_start)
        report.user_properties = self._last.user_properties if self._last else []
        if self._teardown and self._teardown.passed:
            self._teardown = None
        if phase != "setup" and self._last is None:
            self.log(_passed(self.item, "setup"))
        is_ours = why.finding is not None and why.finding.kind == "harness"
        if self._phase["xfail"] is not None and not is_ours:
            report.outcome, report.wasxfail = "skipped", self._phase["xfail"]
        elif self._phase["attempt"] and may_rerun:
            vars(report)["rerun"] = self._phase["attempt"] - 1
            self._undecided = report
            return
        self._end_attempt(report)
        self.is_over = True

    def decide_rerun(self, granted: bool) -> None:
        report, self._undecided = self._undecided, None
        assert report is not None
        if granted:
            vars(report)["outcome"] = "rerun"
        self._end_attempt(report)
        self.is_over = not granted

    def _end_attempt(self, death: pytest.TestReport) -> None:
        self.log(death)
        if death.when != "teardown":
            teardown = _passed(self.item, "teardown")
            teardown.user_properties = death.user_properties
            self.log(teardown)

    def finish(self, leaks: list[Leak]) -> None:
        if leaks and self._teardown:
            for leak in leaks:
                leak["test"] = leak["test"] or self.item.nodeid
                text = "process {pid} ({command}), started by {test}".format(**leak)
                self._teardown.user_properties.append(("guard_leak", text))
            LEAKS.put(self._teardown, leaks)
        self._flush_teardown()

    def _flush_teardown(self) -> None:
        report, self._teardown = self._teardown, None
        if report:
            self.hooks.pytest_runtest_logreport(report=report)

    def add_to_junit(self, message: Message) -> None:
        """Adds what the test wrote straight into JUnit, as with `record_testsuite_property`."""
        name, value = message["name"], message["value"]
        if message["of"] == "test":
            pytest_internals.add_junit_attribute(self.item, name, value)
            return
        # A wide fixture runs once in a plain run, and here once in each test process.
        seen = self.item.config.stash.setdefault(_SUITE_PROPERTIES, set())
        if self._phase["when"] == "call" or (name, value) not in seen:
            seen.add((name, value))
            pytest_internals.add_junit_property(self.item.config, name, value)

    def warn(self, message: Message) -> None:
        # Importing a warning's own module here could initialise CUDA in the supervisor.
        loaded = (
            getattr(sys.modules.get(module), name, None) for module, name in message["classes"]
        )
        category = next(each for each in loaded if isinstance(each, type))
        name, text = message["classes"][0][1], message["text"]
        text = text if category.__name__ == name else f"{name}: {text}"
        warning = warnings.WarningMessage(text, category, message["filename"], message["line"])
        fields = {"when": "runtest", "nodeid": self.item.nodeid, "location": None}
        self.hooks.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": warning, **fields}
        )


def _passed(item: pytest.Item, phase: Phase) -> pytest.TestReport:
    """Makes a passing report for a phase whose own report was lost in a crash."""
    call = pytest.CallInfo.from_call(lambda: None, phase)
    return pytest.TestReport.from_item_and_call(item, call)


def _of_death(
    item: pytest.Item,
    phase: Phase,
    why: Explanation,
    sections: Iterable[tuple[str, str]],
    duration: float,
) -> pytest.TestReport:
    """Makes a report whose text is the same in the terminal, JUnit and JSON."""
    report = _passed(item, phase)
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
