"""Watches the user's server with the same watchdog that the load tests use."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from pytest_vllm_guard.core.errors import SetupError, Status
from pytest_vllm_guard.live.addresses import why_unusable
from pytest_vllm_guard.live.client import RequestFailed, ServerClient
from pytest_vllm_guard.live.metrics import Metrics
from pytest_vllm_guard.live.readiness import DEAD, FAILED, READY, SILENT, SLEEPING, Prober
from pytest_vllm_guard.live.watchdog import Watchdog

Outcome = tuple[Status, str]

_POLL_SECONDS = 1.0
_PRESSURE = 0.9
_WARNING_SECONDS = 300.0
_DOWN = {DEAD: "the engine is dead", FAILED: "the engine cannot run its model"}


class Watch:
    def __init__(
        self, server: ServerClient, stall_seconds: float, warn: Callable[[str], None]
    ) -> None:
        self._server, self._stall_seconds, self._warn = server, stall_seconds, warn
        self._prober = Prober(server, stall_seconds)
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
        engines = self._scrape()
        state = self._prober.poll().state
        if state in _DOWN:
            return Status.FOUND, f"DOWN: /health_generate says that {_DOWN[state]}."
        if engines is None:
            silence = time.monotonic() - self._answered
            if silence < self._stall_seconds or state in (READY, SLEEPING):
                return None
            return Status.FOUND, f"DOWN: /metrics has given {self._failure} for {silence:.0f} s."
        # If /metrics has just answered, this error is the server's own, and not a proxy's.
        if (health := self._server.health()) in (500, 503) and self._server.health() == health:
            return Status.FOUND, f"DOWN: /health says {health}, so the engine is dead."
        stalls = [text for name, metrics in engines.items() if (text := self._judge(name, metrics))]
        self._latest = engines
        if not stalls:
            return None
        says = f"says {health}" if health else "does not answer"
        return Status.FOUND, f"STALLED: {'; '.join(stalls)}. /health {says}."

    def _scrape(self) -> dict[str, Metrics] | None:
        is_first, self._has_polled = not self._has_polled, True
        try:
            if not (engines := self._server.engines()):
                raise RequestFailed("none of vLLM's metrics", 200)
        except RequestFailed as failure:
            if is_first and not failure.timed_out and (failure.status or 0) < 500:
                raise SetupError(why_unusable(self._server, "/metrics", failure)) from None
            self._failure = failure
            return None
        self._answered, self._failure = time.monotonic(), None
        return engines

    def _judge(self, name: str, metrics: Metrics) -> str | None:
        now, last = self._answered, self._latest.get(name)
        if last and metrics.kv_usage >= _PRESSURE and metrics.preemptions > last.preemptions:
            self._warn_once(
                name,
                "pressure",
                f"is under KV pressure: its cache is {metrics.kv_usage:.0%} full and preemptions "
                f"are rising, to {metrics.preemptions:.0f}; lower --max-num-seqs, or add capacity",
            )
        is_awake = not self._is_asleep(name, metrics)
        is_queued = is_awake and metrics.waiting > 0 and not metrics.running
        queue = self._queues.setdefault(name, Watchdog(now))
        # Requests also wait for a stream's next input or a remote prefill, which is no stall.
        is_blocked = is_queued and (
            metrics.kv_usage >= _PRESSURE
            if metrics.waiting_for_room is None
            else metrics.waiting_for_room > 0
        )
        if queue.stalled_for(now, metrics, is_queued) >= self._stall_seconds and not is_blocked:
            self._warn_once(
                name, "queue", f"runs nothing, while {metrics.waiting:.0f} requests wait"
            )
        state = self._prober.latest.of(name)
        # An engine answers between steps. A sliding window's prefill changes no metric.
        may_prefill = state == READY and (metrics.running, metrics.waiting) == (1, 0)
        is_running = metrics.running > 0 and not may_prefill
        has_work = is_awake and (is_running or is_blocked or state == SILENT)
        seconds = self._watchdogs.setdefault(name, Watchdog(now)).stalled_for(
            now, metrics, has_work
        )
        if seconds < self._stall_seconds:
            return None
        return (
            f"engine {name} {self._state(name, metrics)} and made no progress for {seconds:.0f} s"
        )

    def _is_asleep(self, name: str, metrics: Metrics) -> bool:
        return bool(metrics.asleep) or self._prober.latest.of(name) == SLEEPING

    def _state(self, name: str, metrics: Metrics) -> str:
        if self._is_asleep(name, metrics):
            return "is asleep or paused"
        if metrics.running:
            return f"has {metrics.running:.0f} running"
        if metrics.waiting:
            return f"has {metrics.waiting:.0f} waiting but none running"
        is_silent = self._prober.latest.of(name) == SILENT
        return "has not answered /health_generate" if is_silent else "is idle"

    def _warn_once(self, engine: str, topic: str, text: str) -> None:
        if self._answered - self._warned.get((engine, topic), -math.inf) > _WARNING_SECONDS:
            self._warned[engine, topic] = self._answered
            self._warn(f"Warning: engine {engine} {text}.")

    def _conclude(self) -> Outcome:
        if self._failure and not (self._latest and self._server.health() == 200):
            return Status.NOT_CHECKED, f"Not checked: at the end, /metrics gave {self._failure}."
        if stuck := [name for name, each in self._watchdogs.items() if not each.has_seen_progress]:
            return Status.NOT_CHECKED, (
                f"Not checked: engine {', '.join(stuck)} made no progress, but the watch was too "
                "short to call that a stall; make --for longer than --stall-after."
            )
        states = (f"engine {name} {self._state(name, each)}" for name, each in self._latest.items())
        return Status.NOTHING_FOUND, f"No stall: {'; '.join(states)}."
