"""Repeats in the supervisor what an executor says about one test."""

from __future__ import annotations

import builtins
import time
import warnings

import pytest

from pytest_vllm_guard.datatypes.errors import SetupError
from pytest_vllm_guard.isolation.clock import Clock
from pytest_vllm_guard.isolation.deaths import Death, Phase
from pytest_vllm_guard.isolation.wire import Message


class RunningTest:
    def __init__(self, item: pytest.Item, clock: Clock) -> None:
        self.item = item
        self.clock = clock
        self.clean = True
        self.done = False
        self._phase: Phase = "setup"
        self._phase_start = time.monotonic()
        self._limit_is_for_call_only = False

    def hear(self, message: Message) -> None:
        kind = message["kind"]
        if kind == "report":
            config = self.item.config
            data = message["report"]
            self._log(config.hook.pytest_report_from_serializable(config=config, data=data))
        elif kind == "limit":
            self._limit_is_for_call_only = message["call_only"]
            self.clock.restart(message["seconds"])
        elif kind == "warning":
            self._warn(message)
        elif kind == "done":
            self.done = True
        elif kind == "unusable":
            raise SetupError(message["reason"])
        elif kind == "exit":
            pytest.exit(message["reason"], message["status"])
        elif kind == "interrupt":
            raise KeyboardInterrupt

    def fail(self, death: Death) -> None:
        """Reports the phase that the executor died in, and closes the test."""
        item, phase = self.item, self._phase
        self.done = True
        self._log(death.report(item, phase, time.monotonic() - self._phase_start))
        if phase != "teardown":
            call = pytest.CallInfo.from_call(lambda: None, "teardown")
            self._log(pytest.TestReport.from_item_and_call(item, call))

    def _log(self, report: pytest.TestReport) -> None:
        if isinstance(report.longrepr, list):  # JSON has no tuples, and pytest insists on one
            report.longrepr = tuple(report.longrepr)
        self.clean &= not report.failed and not hasattr(report, "wasxfail")
        if type(report) is pytest.TestReport:  # a subtest's report ends no phase
            self._phase = "call" if report.when == "setup" and report.passed else "teardown"
            self._phase_start = time.monotonic()
            if report.when == "call" and self._limit_is_for_call_only:
                self.clock.restart(None)
            elif report.failed:
                # pytest-timeout stops at a failure. A stuck teardown must still end.
                self.clock.restart(self.clock.limit)
        self.item.ihook.pytest_runtest_logreport(report=report)

    def _warn(self, message: Message) -> None:
        name = message["category"]
        # Importing a warning's own module here could initialise CUDA in the supervisor.
        category = getattr(builtins, name, None) or getattr(pytest, name, None)
        category = category or type(name, (Warning,), {})
        warning = warnings.WarningMessage(
            category(message["text"]), category, message["filename"], message["line"]
        )
        self.item.ihook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": warning,
                "when": "runtest",
                "nodeid": self.item.nodeid,
                "location": None,
            }
        )
