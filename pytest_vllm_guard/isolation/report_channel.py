"""Sends pytest's reports and events from the test process to the supervisor."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from pytest_vllm_guard.isolation import pytest_internals
from pytest_vllm_guard.isolation.contract import RETIRES_ITS_PROCESS
from pytest_vllm_guard.isolation.output import Redirection, clip
from pytest_vllm_guard.isolation.wire import Message, Wire


class Forwarder:
    _wire: Wire
    _redirection: Redirection

    def __init__(self, session: pytest.Session) -> None:
        self._session = session
        self._terminal = _Terminal()
        self._deaths = _EarlierDeaths()
        self._has_failed = False
        self.is_clean = True
        manager = session.config.pluginmanager
        manager.register(self)
        manager.register(self._deaths)
        pytest_internals.redirect_terminal(session.config, self._terminal)

    def connect(self, wire: Wire, redirection: Redirection) -> None:
        self._wire, self._redirection = wire, redirection

    def start_test(self, order: Message) -> None:
        self._deaths.attempts, self._deaths.summary = order["attempts"], order["death"]
        config = self._session.config
        if order["junit"] and not pytest_internals.writes_junit(config):
            pytest_internals.stand_in_for_junit(config, self._send_to_junit)

    def _send_to_junit(self, of: str, name: object, value: object) -> None:
        """Only the supervisor writes the file."""
        if self._wire.is_ours():  # what a test's own fork records is lost in a plain run too
            self._wire.send("junit", of=of, name=str(name), value=str(value))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        self._has_failed = False
        with self._phase(item, "setup"):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        with self._phase(item, "call"):
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        with self._phase(item, "teardown"):
            return (yield)

    @pytest.hookimpl(specname="pytest_runtest_teardown", trylast=True)
    def pytest_runtest_teardown_all_if_leaving(self, item: pytest.Item) -> None:
        """Tears down wider fixtures here, where pytest still reports their errors as usual."""
        self.is_clean &= RETIRES_ITS_PROCESS not in item.stash
        if not self.is_clean:
            pytest_internals.tear_down_fixtures(self._session, None)

    @contextlib.contextmanager
    def _phase(self, item: pytest.Item, when: str) -> Iterator[None]:
        self._redirection.start_phase()
        attempt = getattr(item, "execution_count", None)  # pytest-rerunfailures sets it
        if not self._deaths.include(attempt):
            xfail = _xfail_reason(item)
            self._wire.send(
                "phase", when=when, attempt=attempt, xfail=xfail, failed=self._has_failed
            )
        with self._terminal.forwarding_to(self._wire):
            yield

    def pytest_exception_interact(self) -> None:
        self._has_failed = True

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None]:
        with self._terminal.forwarding_to(None):
            yield  # first, as a failed subtest fails its test only now
        is_rerun = str(report.outcome) == "rerun"
        attempt = getattr(report, "rerun", -1) + 1
        if self._deaths.include(attempt):
            if attempt == self._deaths.attempts and report.when == "setup":
                self._wire.send("rerun", granted=is_rerun)
            return
        self.is_clean &= not (report.failed or is_rerun or hasattr(report, "wasxfail"))
        config = self._session.config
        data = config.hook.pytest_report_to_serializable(config=config, report=report)
        data["sections"] = [(title, clip(text)) for title, text in report.sections]
        data["user_properties"] = [(name, _plain(value)) for name, value in report.user_properties]
        # The supervisor looks at a failed test's processes before its fixtures end them.
        waits = report.failed and type(report) is pytest.TestReport
        # A routine report can wait, because another message follows at once.
        is_routine = report.passed and type(report) is pytest.TestReport
        (self._wire.send_later if is_routine else self._wire.send)(
            "report", report=data, waits=waits
        )
        if waits:
            self._wire.receive()

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # the supervisor sees the other warnings itself
            self._wire.send(
                "warning",
                text=str(warning_message.message),
                classes=[(c.__module__, c.__name__) for c in warning_message.category.__mro__],
                filename=warning_message.filename,
                line=warning_message.lineno,
            )

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> bool:
        self._wire.send("limit", seconds=settings.timeout, call_only=settings.func_only)
        return True

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> bool:
        return True


class _EarlierDeaths:
    """Replays attempts that crashed, so that pytest-rerunfailures can decide on another one."""

    attempts = 0
    summary = ""

    def include(self, attempt: int | None) -> bool:
        return 0 < (attempt or 0) <= self.attempts

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self.include(getattr(item, "execution_count", None)):
            pytest.fail(self.summary, pytrace=False)


class _Terminal(io.StringIO):
    """Forwards live logs and --setup-show. The supervisor prints everything else itself."""

    _wire: Wire | None = None

    @contextlib.contextmanager
    def forwarding_to(self, wire: Wire | None) -> Iterator[None]:
        previous, self._wire = self._wire, wire
        try:
            yield
        finally:
            self._wire = previous

    def write(self, text: str) -> int:
        if self._wire and self._wire.is_ours():
            self._wire.send("terminal", text=text)
        return len(text)


def _xfail_reason(item: pytest.Item) -> str | None:
    """Returns the reason of an xfail that covers a crash. One with `raises` does not."""
    if not item.get_closest_marker("xfail") or item.config.getoption("runxfail"):
        return None
    return pytest_internals.unconditional_xfail(item)


def _plain(value: Any) -> Any:
    """Keeps a value that survives JSON, and turns any other into the text that JUnit shows."""
    kind = type(value)
    if kind is list and all(_plain(each) is each for each in value):
        return value
    if kind is dict and all(type(k) is str and _plain(v) is v for k, v in value.items()):
        return value
    return value if value is None or kind in (bool, int, float, str) else str(value)
