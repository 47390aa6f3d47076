"""Tells a stalled server from a busy or an idle one, by its token counters alone."""

from __future__ import annotations


class Watchdog:
    def __init__(self, now: float) -> None:
        self._tokens: float | None = None
        self._since = now

    def stalled_for(self, now: float, tokens: float | None, has_work: bool) -> float:
        """Seconds for which there has been work and no token. `tokens` is None if unreadable."""
        if not has_work or (tokens is not None and tokens != self._tokens):
            self._since = now
        self._tokens = self._tokens if tokens is None else tokens
        return now - self._since
