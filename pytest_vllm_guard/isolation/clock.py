"""Tracks a test's time limit. Time spent compiling counts against a separate limit."""

from __future__ import annotations

import time

from pytest_vllm_guard.core.findings import STILL_COMPILING
from pytest_vllm_guard.datatypes.errors import Symptom

_START_SECONDS = 600.0


class Clock:
    def __init__(self, default_limit: float | None, compile_limit: float) -> None:
        self.limit = default_limit
        """This limit also covers setup and teardown."""
        self.compile_time = 0.0
        self._compile_limit = compile_limit
        self._restart(_START_SECONDS)  # a new process's start is not the test's own time

    def set_limit(self, seconds: float, call_only: bool) -> None:
        if call_only:
            self._restart(seconds)
        else:
            self.limit = seconds

    def enter_phase(self, when: str, after_a_failure: bool) -> None:
        # pytest-timeout stops at a failure. A stuck teardown must still end.
        anew = after_a_failure or self._current_limit != self.limit
        if when == "setup" or (when == "teardown" and anew):
            self._restart(self.limit)

    def _restart(self, limit: float | None) -> None:
        self._current_limit = limit
        self._test_time = 0.0
        self.skip()

    def skip(self) -> None:
        """Charges nobody for the time since the last charge, because the supervisor used it."""
        self._last = time.monotonic()

    def since_charged(self) -> float:
        return time.monotonic() - self._last

    def charge(self, compiling: bool) -> None:
        """Adds the time since the last charge to the compile time or to the test's time."""
        if compiling:
            self.compile_time += self.since_charged()
        else:
            self._test_time += self.since_charged()
        self.skip()

    def overrun(self) -> Symptom | None:
        if self._compile_limit and self.compile_time > self._compile_limit:
            text = f"Timeout: still compiling after {self._compile_limit:g} s"
            return Symptom(f"{text}; --guard-compile-timeout raises this limit", STILL_COMPILING)
        if self._current_limit and self._test_time > self._current_limit:
            return Symptom(f"Timeout: no result after {self._current_limit:g} s", "timeout.result")
        return None
