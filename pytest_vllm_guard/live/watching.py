"""Watches the user's server with the same watchdog that the load tests use."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from pytest_vllm_guard.core.errors import SetupError, Status
from pytest_vllm_guard.live.client import RequestFailed, ServerClient
from pytest_vllm_guard.live.metrics import Metrics
from pytest_vllm_guard.live.watchdog import Watchdog

Outcome = tuple[Status, str]

_POLL_SECONDS = 1.0
_PRESSURE = 0.9
_WARNING_SECONDS = 300.0


class Watch:
    def __init__(
        self, server: ServerClient, stall_seconds: float, warn: Callable[[str], None]
    ) -> None:
        self._server, self._stall_seconds, self._warn = server, stall_seconds, warn
        self._watchdogs: dict[str, Watchdog] = {}
        self._queues: dict[str, Watchdog] = {}
        self._latest: dict[str, Metrics] = {}
        self._answered = time.monotonic()
        self._failure: RequestFailed | None = None
        self._warned: dict[tuple[str, str], float] = {}
        self._has_polled = False

    def run(self, seconds: float | None) -> Outcome:
        outcome = self._poll()
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        while outcome is None and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS, self._stall_seconds / 4))
            outcome = self._poll()
        return outcome or self._conclude()

    def _poll(self) -> Outcome | None:
        is_first, self._has_polled = not self._has_polled, True
        try:
            engines = self._server.engines()
            if not engines:
                raise RequestFailed("none of vLLM's metrics", 200)
        except RequestFailed as failure:
            if is_first and not failure.timed_out:
                raise SetupError(_why_unwatchable(self._server.url, failure)) from None
            self._failure = failure
            self._watchdogs.clear()  # it may be restarting
            silence = time.monotonic() - self._answered
            if silence < self._stall_seconds:
                return None
            return Status.FOUND, f"DOWN: /metrics has given {failure} for {silence:.0f} s."
        self._answered, self._failure = time.monotonic(), None
        stalls = [text for name, metrics in engines.items() if (text := self._judge(name, metrics))]
        self._latest = engines
        if not stalls:
            return None
        health = self._server.health()
        says = f"says {health}" if health else "does not answer"
        return Status.FOUND, f"STALLED: {'; '.join(stalls)}. /health {says}."

    def _judge(self, name: str, metrics: Metrics) -> str | None:
        now, last = self._answered, self._latest.get(name)
        if last and metrics.kv_usage >= _PRESSURE and metrics.preemptions > last.preemptions:
            self._warn_once(
                name,
                "pressure",
                f"is under KV pressure: its cache is {metrics.kv_usage:.0%} full and preemptions "
                f"are rising, to {metrics.preemptions:.0f}; lower --max-num-seqs, or add capacity",
            )
        # A queue is no stall: requests also wait for a stream's next chunk or a remote prefill.
        is_queued = metrics.waiting > 0 and not metrics.running
        if (
            self._queues.setdefault(name, Watchdog(now)).stalled_for(now, metrics, is_queued)
            >= self._stall_seconds
        ):
            self._warn_once(
                name, "queue", f"runs nothing, while {metrics.waiting:.0f} requests wait"
            )
        seconds = self._watchdogs.setdefault(name, Watchdog(now)).stalled_for(
            now, metrics, metrics.running > 0
        )
        if seconds < self._stall_seconds:
            return None
        return (
            f"engine {name} has {metrics.running:.0f} running and made no progress for "
            f"{seconds:.0f} s"
        )

    def _warn_once(self, engine: str, topic: str, text: str) -> None:
        if self._answered - self._warned.get((engine, topic), -math.inf) > _WARNING_SECONDS:
            self._warned[engine, topic] = self._answered
            self._warn(f"Warning: engine {engine} {text}.")

    def _conclude(self) -> Outcome:
        if self._failure:
            return Status.NOT_CHECKED, f"Not checked: at the end, /metrics gave {self._failure}."
        if (health := self._server.health()) and health >= 500:
            return Status.FOUND, f"DOWN: /health says {health}."
        if stuck := [name for name, each in self._watchdogs.items() if not each.has_seen_progress]:
            return Status.NOT_CHECKED, (
                f"Not checked: engine {', '.join(stuck)} made no progress, but the watch was too "
                "short to call that a stall; make --for longer than --stall-after."
            )
        states = (
            f"engine {name} {f'has {each.running:.0f} running' if each.running else 'is idle'}"
            for name, each in self._latest.items()
        )
        return Status.NOTHING_FOUND, f"No stall: {'; '.join(states)}."


def _why_unwatchable(url: str, failure: RequestFailed) -> str:
    if failure.status in (401, 403):
        return f"{url} refused us with HTTP {failure.status}; put its key in VLLM_API_KEY"
    if failure.status is None:
        return (
            f"{url} is unreachable: {failure}; check the address, and that the server has started"
        )
    if 300 <= failure.status < 400:
        return f"{url} redirects, and only the address given is contacted; give the server's own"
    got = failure if failure.status == 200 else f"HTTP {failure.status}"
    return f"{url} is no vLLM server, or has --disable-log-stats: its /metrics gives {got}"
