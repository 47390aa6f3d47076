"""Tells a stalled engine from a busy or an idle one, by its metrics alone."""

from __future__ import annotations

from pytest_vllm_guard.live.metrics import Metrics


class Watchdog:
    def __init__(self, now: float) -> None:
        self.has_seen_progress = False
        self._since = now
        self._last: Metrics | None = None
        self._fullest = 0.0
        """This is the highest use of the KV cache since the last token."""
        self._preemptions = 0.0
        """This is the count of preemptions at the last token."""

    def stalled_for(self, now: float, metrics: Metrics | None, has_work: bool) -> float:
        """Returns the seconds with work but no progress. `metrics` is None if unreadable."""
        is_first = self._last is None and metrics is not None
        advanced = metrics is not None and self._advanced(metrics)
        self.has_seen_progress |= advanced or not has_work
        if advanced or is_first or not has_work:
            self._since = now
        return now - self._since

    def _advanced(self, metrics: Metrics) -> bool:
        last, self._last = self._last, metrics
        if last is None or metrics.tokens != last.tokens:  # a restart lowers the count
            self._fullest, self._preemptions = metrics.kv_usage, metrics.preemptions
            return last is not None
        # A prompt's tokens are counted only when its prefill ends, but each chunk takes blocks.
        # A request that is preempted again and again takes blocks too, but never a new peak.
        to_beat = last.kv_usage if metrics.preemptions == self._preemptions else self._fullest
        self._fullest = max(self._fullest, metrics.kv_usage)
        return metrics.kv_usage > to_beat
