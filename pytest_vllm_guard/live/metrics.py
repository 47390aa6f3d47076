"""Holds the figures from a server's /metrics that show whether it makes progress."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Metrics:
    """Holds one reading of /metrics."""

    tokens: float
    """This counts the prompt tokens and generated tokens so far."""
    running: float
    waiting: float
    drafts: float
    cache_hits: float
    kv_usage: float = 0.0
    preemptions: float = 0.0
    accepted_drafts: float = 0.0
    finished: float = 0.0
    """This counts the requests that have ended."""
    asleep: float = 0.0
    waiting_for_room: float | None = None
    """The other waiting requests wait for a transfer, a grammar or their own next input."""
