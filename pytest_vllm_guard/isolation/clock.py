"""A test's time limit, with compilation kept on an account of its own."""

from __future__ import annotations

import time


class Clock:
    def __init__(self, limit: float | None, compile_limit: float) -> None:
        self._compile_limit = compile_limit
        self.compile_time = 0.0
        self.restart(limit)

    def restart(self, limit: float | None) -> None:
        self.limit = limit
        self._test_time = 0.0
        self._last = time.monotonic()

    def since_charged(self) -> float:
        return time.monotonic() - self._last

    def charge(self, compiling: bool) -> None:
        """Books the time since the last call."""
        now = time.monotonic()
        if compiling:
            self.compile_time += now - self._last
        else:
            self._test_time += now - self._last
        self._last = now

    def overrun(self) -> str | None:
        if self._compile_limit and self.compile_time > self._compile_limit:
            return (
                f"Timeout: still compiling after {self._compile_limit:g} s; "
                "--guard-compile-timeout raises this limit"
            )
        if self.limit and self._test_time > self.limit:
            return f"Timeout: no result after {self.limit:g} s"
        return None
