"""Tells our requests from other people's, so that a server in use gets no load from us."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from pytest_vllm_guard.datatypes.errors import NotChecked
from pytest_vllm_guard.live.client import ServerClient
from pytest_vllm_guard.live.metrics import Metrics

_READINGS, _SECONDS_APART = 5, 0.5
_REMEDY = "measure a server with no other traffic, or accept the load on it with --allow-busy"


class Traffic:
    def __init__(self, server: ServerClient, may_be_busy: bool, is_said_to_be_idle: bool) -> None:
        self.server = server
        self.may_be_busy, self._is_said_to_be_idle = may_be_busy, is_said_to_be_idle
        self._first: Metrics | None = None
        self._ours: list[bool] = []
        """This says of each request whether it was answered. Threads can append safely."""

    def require_idle(self) -> None:
        """Call this before the first request. Short requests may all end between two readings."""
        self._first = self.server.metrics() if self.server.reports("num_requests_running") else None
        if self.may_be_busy:
            return
        for now in self._readings():
            if not (self._first and now):
                if self._is_said_to_be_idle:
                    return
                raise NotChecked(
                    f"nothing was sent, as {self.server.url}/metrics does not say whether the "
                    "server is busy; if it has no other traffic, say so with --assume-idle"
                )
            if requests := now.running + now.waiting:
                sign = f"has {requests:,.0f} running or waiting"
            elif (now.tokens, now.finished) != (self._first.tokens, self._first.finished):
                sign = "has just served requests"
            else:
                continue
            raise NotChecked(
                f"nothing was sent, as {self.server.url} is busy: it {sign}; {_REMEDY}"
            )

    def require_no_others(self) -> None:
        """Call this while no request of ours is under way."""
        if not self.may_be_busy and all((self._others(e) or 0) > 0 for e in self._readings()):
            raise NotChecked(f"we stopped, as the server became busy with other traffic; {_REMEDY}")

    def others(self) -> int | None:
        """Counts the requests that were not ours. The server counts each just after its reply."""
        for now in self._readings():
            if not (count := self._others(now)):
                break
        return count

    @contextlib.contextmanager
    def ours(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._ours.append(False)
            raise
        self._ours.append(True)

    def _others(self, now: Metrics | None) -> int | None:
        """The server may or may not count a request of ours that failed."""
        if not (self._first and now):
            return None
        seen = round(now.finished - self._first.finished + now.running + now.waiting)
        return seen - min(max(seen, sum(self._ours)), len(self._ours))

    def _readings(self) -> Iterator[Metrics | None]:
        for number in range(_READINGS):
            time.sleep(_SECONDS_APART if number else 0)
            yield self.server.metrics() if self._first else None
